apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: websites.example.com
spec:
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
                description: >-
                  A Secret in this namespace whose entries become environment variables. The pods
                  roll when it changes.
                nullable: true
                type: string
              teardown:
                description: >-
                  A command that runs in the image when the Website is deleted. The pages are
                  served until it succeeds.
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
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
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
