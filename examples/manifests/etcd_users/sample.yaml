apiVersion: example.com/v1
kind: EtcdRole
metadata:
  name: orders
spec:
  prefix: orders/
  access: ReadWrite
---
apiVersion: example.com/v1
kind: EtcdUser
metadata:
  name: shop
spec:
  roles: [orders]
