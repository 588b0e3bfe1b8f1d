apiVersion: {{ group }}/v1
kind: {{ kind }}
metadata:
  name: hello
spec:
  text: Hello, world
