apiVersion: example.com/v1
kind: Website
metadata:
  name: shop
spec:
  image: nginxinc/nginx-unprivileged:stable
  replicas: 2
  secretName: shop
  pages:
    index.html: <h1>Open</h1>
  # Here a real site would purge its CDN, or take itself out of a load balancer.
  teardown: [sh, -c, echo the shop is closing]
