# The website operator and all that it may do. Apply crd.yaml first, and name your own build of the image below.
apiVersion: v1
kind: Namespace
metadata:
  name: website-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: website
  namespace: website-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: website
rules:
  - apiGroups: [example.com]
    resources: [websites]
    # It updates a Website only to hold it for its teardown.
    verbs: [get, list, watch, update]
  - apiGroups: [example.com]
    resources: [websites/status]
    verbs: [update]
  - apiGroups: [""]
    resources: [configmaps, services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, patch, delete]
  # The operator asks only for metadata, but RBAC cannot grant less than the whole Secret.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: website
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: website
subjects:
  - kind: ServiceAccount
    name: website
    namespace: website-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: website-election
  namespace: website-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [website]
    verbs: [get, watch, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: website-election
  namespace: website-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: website-election
subjects:
  - kind: ServiceAccount
    name: website
    namespace: website-system
---
# The operator registers its webhooks itself, and gives the CRD its second version.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: website-webhooks
rules:
  # RBAC cannot limit these by name.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    verbs: [list, create]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [website]
    verbs: [get, watch, patch, delete]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [websites.example.com]
    verbs: [get, list, watch, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: website-webhooks
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: website-webhooks
subjects:
  - kind: ServiceAccount
    name: website
    namespace: website-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: website-webhooks
  namespace: website-system
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [website-webhooks]
    verbs: [get, list, watch, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: website-webhooks
  namespace: website-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: website-webhooks
subjects:
  - kind: ServiceAccount
    name: website
    namespace: website-system
---
apiVersion: v1
kind: Service
metadata:
  name: website-webhooks
  namespace: website-system
spec:
  selector:
    app.kubernetes.io/name: website-operator
  ports:
    - name: webhooks
      port: 443
      targetPort: webhooks
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: website
  namespace: website-system
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: website-operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: website-operator
    spec:
      serviceAccountName: website
      # The webhooks linger for 5 s, handlers get 25 s, and events and the Lease a few more.
      terminationGracePeriodSeconds: 40
      containers:
        - name: operator
          image: example.com/website-operator:0.1.0
          args: [
            --leader-elect, website-system/website,
            --listen, ":8080",
            --webhook-listen, ":9443",
            --webhook-secret, website-system/website-webhooks,
            --webhook-service, website-system/website-webhooks,
            --install-crd]
          ports:
            - name: http
              containerPort: 8080
            - name: webhooks
              containerPort: 9443
          livenessProbe:
            httpGet: {path: /healthz, port: http}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
