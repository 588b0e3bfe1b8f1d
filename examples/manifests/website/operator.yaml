# Derived from the operator's code. After a change to that, print it again.
---
apiVersion: v1
kind: Namespace
metadata:
  labels:
    remuda/component: namespace
    remuda/operator: website-system.website
  name: website-system
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    remuda/component: crd
    remuda/operator: website-system.website
  name: websites.example.com
spec:
  conversion:
    strategy: Webhook
    webhook:
      clientConfig:
        service:
          name: website-webhooks
          namespace: website-system
          path: /convert
          port: 443
      conversionReviewVersions:
      - v1
  group: example.com
  names:
    kind: Website
    plural: websites
    singular: website
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Available")].status
      name: Available
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1
    schema:
      openAPIV3Schema:
        description: Static pages, served by a Deployment behind a Service.
        properties:
          spec:
            description: The pages to serve, and how.
            properties:
              image:
                description: An image that serves /usr/share/nginx/html on port 8080.
                type: string
              pages:
                additionalProperties:
                  type: string
                default: {}
                description: The text of each file, by its name.
                type: object
              replicas:
                description: How many pods to run. The default is 1.
                format: int32
                minimum: 0.0
                nullable: true
                type: integer
              secretName:
                description: A Secret in this namespace whose entries become environment variables. The pods roll when it changes.
                nullable: true
                type: string
              teardown:
                description: A command that runs in the image when the Website is deleted. The pages are served until it succeeds.
                items:
                  type: string
                nullable: true
                type: array
            required:
            - image
            type: object
          status:
            description: What the operator last saw.
            nullable: true
            properties:
              conditions:
                default: []
                description: Applied, SecretFound and Available.
                items:
                  description: Condition contains details for one aspect of the current state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: lastTransitionTime is the last time the condition transitioned from one status to another. This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: message is a human readable message indicating details about the transition. This may be an empty string.
                      type: string
                    observedGeneration:
                      description: observedGeneration represents the .metadata.generation that the condition was set based upon. For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date with respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: reason contains a programmatic identifier indicating the reason for the condition's last transition. Producers of specific condition types may define expected values and meanings for this field, and whether the values are considered a guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              secretVersion:
                description: The UID and resourceVersion of the Secret that the pods were last rolled for.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: Website
        type: object
    served: true
    storage: true
    subresources:
      status: {}
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Static pages, served by a Deployment behind a Service.
        properties:
          spec:
            description: The pages to serve, and how.
            properties:
              image:
                description: An image that serves /usr/share/nginx/html on port 8080.
                type: string
              pages:
                additionalProperties:
                  type: string
                default: {}
                description: The text of each file, by its name.
                type: object
              size:
                description: How many pods to run. The default is 1.
                format: int32
                minimum: 0.0
                nullable: true
                type: integer
            required:
            - image
            type: object
          status:
            description: What the operator last saw.
            nullable: true
            properties:
              conditions:
                default: []
                description: Applied, SecretFound and Available.
                items:
                  description: Condition contains details for one aspect of the current state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: lastTransitionTime is the last time the condition transitioned from one status to another. This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: message is a human readable message indicating details about the transition. This may be an empty string.
                      type: string
                    observedGeneration:
                      description: observedGeneration represents the .metadata.generation that the condition was set based upon. For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date with respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: reason contains a programmatic identifier indicating the reason for the condition's last transition. Producers of specific condition types may define expected values and meanings for this field, and whether the values are considered a guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              secretVersion:
                description: The UID and resourceVersion of the Secret that the pods were last rolled for.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: Website
        type: object
    served: true
    storage: false
    subresources:
      status: {}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  labels:
    remuda/component: workload
    remuda/operator: website-system.website
  name: website
  namespace: website-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    remuda/component: rbac
    remuda/operator: website-system.website
  name: website-system.website
rules:
- apiGroups:
  - ""
  resources:
  - configmaps
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ""
  resources:
  - events
  verbs:
  - create
  - patch
- apiGroups:
  - ""
  resources:
  - secrets
  verbs:
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - services
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - mutatingwebhookconfigurations
  verbs:
  - list
  - create
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - validatingwebhookconfigurations
  verbs:
  - list
  - create
- apiGroups:
  - apiextensions.k8s.io
  resourceNames:
  - websites.example.com
  resources:
  - customresourcedefinitions
  verbs:
  - get
  - list
  - watch
  - create
  - patch
- apiGroups:
  - apps
  resources:
  - deployments
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - batch
  resources:
  - jobs
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - example.com
  resources:
  - websites
  verbs:
  - get
  - list
  - watch
  - create
  - update
- apiGroups:
  - example.com
  resources:
  - websites/status
  verbs:
  - update
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    remuda/component: rbac
    remuda/operator: website-system.website
  name: website-system.website
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: website-system.website
subjects:
- kind: ServiceAccount
  name: website
  namespace: website-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    remuda/component: rbac
    remuda/operator: website-system.website
  name: website-system.website
  namespace: website-system
rules:
- apiGroups:
  - ""
  resourceNames:
  - website-webhooks
  resources:
  - secrets
  verbs:
  - get
  - create
  - patch
- apiGroups:
  - coordination.k8s.io
  resourceNames:
  - website
  resources:
  - leases
  verbs:
  - get
  - watch
  - create
  - update
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    remuda/component: rbac
    remuda/operator: website-system.website
  name: website-system.website
  namespace: website-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: website-system.website
subjects:
- kind: ServiceAccount
  name: website
  namespace: website-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    remuda/component: rbac
    remuda/operator: website-system.website
  name: website-system.website:webhooks
rules:
- apiGroups:
  - admissionregistration.k8s.io
  resourceNames:
  - website
  resources:
  - mutatingwebhookconfigurations
  verbs:
  - get
  - watch
  - patch
  - delete
- apiGroups:
  - admissionregistration.k8s.io
  resourceNames:
  - website
  resources:
  - validatingwebhookconfigurations
  verbs:
  - get
  - watch
  - patch
  - delete
- apiGroups:
  - rbac.authorization.k8s.io
  resourceNames:
  - website-system.website:webhooks
  resources:
  - clusterroles
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    remuda/component: rbac
    remuda/operator: website-system.website
  name: website-system.website:webhooks
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: website-system.website:webhooks
subjects:
- kind: ServiceAccount
  name: website
  namespace: website-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    remuda/component: rbac
    remuda/operator: website-system.website
  name: website-system.website:view
rules:
- apiGroups:
  - example.com
  resources:
  - websites
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - example.com
  resources:
  - websites/status
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    remuda/component: rbac
    remuda/operator: website-system.website
  name: website-system.website:edit
rules:
- apiGroups:
  - example.com
  resources:
  - websites
  verbs:
  - get
  - list
  - watch
  - create
  - update
  - patch
  - delete
  - deletecollection
---
apiVersion: v1
kind: Service
metadata:
  labels:
    remuda/component: workload
    remuda/operator: website-system.website
  name: website-webhooks
  namespace: website-system
spec:
  ports:
  - name: webhooks
    port: 443
    targetPort: webhooks
  selector:
    app.kubernetes.io/name: website-operator
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  labels:
    remuda/component: workload
    remuda/operator: website-system.website
  name: website
  namespace: website-system
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: website-operator
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: apps/v1
kind: Deployment
metadata:
  labels:
    remuda/component: workload
    remuda/operator: website-system.website
  name: website
  namespace: website-system
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: website-operator
  strategy:
    rollingUpdate:
      maxSurge: 25%
      maxUnavailable: 25%
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/name: website-operator
    spec:
      containers:
      - args:
        - --leader-elect
        - website-system/website
        - --listen
        - ":8080"
        - --webhook-listen
        - ":9443"
        - --webhook-secret
        - website-system/website-webhooks
        - --webhook-service
        - website-system/website-webhooks
        - --install-crd
        image: example.com/website-operator:0.1.0
        livenessProbe:
          httpGet:
            path: /healthz
            port: http
        name: operator
        ports:
        - containerPort: 8080
          name: http
        - containerPort: 9443
          name: webhooks
        readinessProbe:
          httpGet:
            path: /readyz
            port: http
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsNonRoot: true
          runAsUser: 65532
          seccompProfile:
            type: RuntimeDefault
      serviceAccountName: website
      terminationGracePeriodSeconds: 40
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/name: website-operator
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
