apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: appwrappers.mcad.ibm.com
  labels:
    app.kubernetes.io/part-of: gpu-spawner
spec:
  group: mcad.ibm.com
  scope: Namespaced
  names:
    kind: AppWrapper
    plural: appwrappers
    singular: appwrapper
    shortNames: [aw]
    categories: [gpu-spawner]
  versions:
    - name: v1beta1
      served: true
      storage: true
      # The status is the record of admission, so the right to edit a wrapper must not cover it.
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Team, type: string, jsonPath: .status.team}
        - {name: GPUs, type: integer, jsonPath: .status.totalgpu}
        - {name: Reason, type: string, jsonPath: .status.reason}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
      schema:
        openAPIV3Schema:
          description: Objects that are created together, once quota and the nodes have room.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [resources]
              # Wrappers written for MCAD carry fields that we have no use for.
              x-kubernetes-preserve-unknown-fields: true
              properties:
                priority:
                  description: Higher goes first. The default is 0.
                  type: integer
                  format: int32
                resources:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    GenericItems:
                      description: The objects to create.
                      type: array
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        properties:
                          generictemplate:
                            description: One complete object, in the wrapper's namespace.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          completionstatus:
                            description: Condition types, comma-separated, that mean it is done.
                            type: string
                          custompodresources:
                            description: Its pods' needs, if greater than its templates show.
                            type: array
                            items:
                              type: object
                              properties:
                                replicas: {type: integer, nullable: true}
                                requests: {type: object, x-kubernetes-preserve-unknown-fields: true}
                                limits: {type: object, x-kubernetes-preserve-unknown-fields: true}
                schedulingSpec:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    minAvailable:
                      description: Return to the queue when fewer pods are running or succeeded.
                      type: integer
                    dispatchDuration:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        limit:
                          description: Seconds that it may run, counted from admission.
                          type: integer
            status:
              description: Written by the dispatcher.
              type: object
              x-kubernetes-preserve-unknown-fields: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: quotasubtrees.ibm.com
  labels:
    app.kubernetes.io/part-of: gpu-spawner
spec:
  group: ibm.com
  scope: Namespaced
  names:
    kind: QuotaSubtree
    plural: quotasubtrees
    singular: quotasubtree
    shortNames: [qst]
    categories: [gpu-spawner]
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Tree, type: string, jsonPath: .metadata.labels.tree}
        - {name: Parent, type: string, jsonPath: .spec.parent}
        - {name: Problem, type: string, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          description: Sibling nodes of the quota tree that the label `tree` names.
          type: object
          properties:
            spec:
              type: object
              properties:
                parent:
                  description: The quota node above these. Without it, the child is the root.
                  type: string
                parentNamespace: {description: Has no effect., type: string}
                children:
                  type: array
                  items:
                    type: object
                    properties:
                      name: {description: Unique in the tree. A leaf is a team., type: string}
                      namespace: {description: Has no effect., type: string}
                      path: {description: Has no effect., type: string}
                      quotas:
                        type: object
                        properties:
                          disabled: {description: Has no effect., type: boolean}
                          hardLimit:
                            description: If true, work below this node never borrows past it.
                            type: boolean
                          requests:
                            description: Amounts by resource name.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
            status:
              description: Written by the dispatcher.
              type: object
              x-kubernetes-preserve-unknown-fields: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: reservations.gpu-spawner.internal
  labels:
    app.kubernetes.io/part-of: gpu-spawner
spec:
  group: gpu-spawner.internal
  scope: Namespaced
  names:
    kind: Reservation
    plural: reservations
    singular: reservation
    categories: [gpu-spawner]
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Team, type: string, jsonPath: .spec.team}
        - {name: GPUs, type: integer, jsonPath: .spec.gpus}
        - {name: Node, type: string, jsonPath: .spec.node}
        - {name: From, type: string, jsonPath: .spec.from}
        - {name: For, type: string, jsonPath: .spec.for}
        - {name: Weekly, type: boolean, jsonPath: .spec.weekly}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
      schema:
        openAPIV3Schema:
          description: GPUs for a team, or a node for maintenance. Only the dispatcher's own namespace counts.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [from]
              properties:
                team: {description: The team that may use the GPUs., type: string}
                gpus: {description: How many., type: integer, format: int32}
                model: {description: The GPU model. The default is any., type: string}
                node: {description: The node that is due for maintenance. It takes no team., type: string}
                from: {description: 'When the first window opens, such as 2027-03-02 14:00.', type: string}
                timeZone: {description: 'Such as Europe/Berlin. The default is UTC.', type: string}
                for:
                  description: How long a window lasts, such as 2h. Without it, maintenance lasts until deleted.
                  x-kubernetes-int-or-string: true
                weekly: {description: Repeat at the same local time each week., type: boolean}
                stopRunning: {description: 'Stop work that is in the way, after a warning.', type: boolean}
                grace:
                  description: How long unclaimed GPUs stay reserved. The default is 15m.
                  x-kubernetes-int-or-string: true
            status:
              description: Written by the dispatcher.
              type: object
              x-kubernetes-preserve-unknown-fields: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: budgets.gpu-spawner.internal
  labels:
    app.kubernetes.io/part-of: gpu-spawner
spec:
  group: gpu-spawner.internal
  scope: Namespaced
  names:
    kind: Budget
    plural: budgets
    singular: budget
    categories: [gpu-spawner]
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Team, type: string, jsonPath: .spec.team}
        - {name: Hours, type: number, jsonPath: .spec.hours}
        - {name: Every, type: string, jsonPath: .spec.every}
        - {name: Each user, type: boolean, jsonPath: .spec.eachUser}
        - {name: Model, type: string, jsonPath: .spec.model}
        - {name: Until, type: string, jsonPath: .spec.until}
      schema:
        openAPIV3Schema:
          description: GPU-hours for a team or each of its users. Only the dispatcher's own namespace counts.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [team, hours]
              properties:
                team: {description: The team whose work is charged., type: string, minLength: 1}
                hours: {description: GPU-hours in each period., type: number, minimum: 0}
                every:
                  description: It renews each Monday, or on the 1st. The default is never.
                  type: string
                  enum: [week, month, once]
                until: {description: 'Its last day, such as 2027-06-30. After that it has no effect.', type: string}
                eachUser: {description: Each user of the team has these hours., type: boolean}
                model: {description: The GPU model. The default is any., type: string}
                timeZone: {description: 'Such as Europe/Berlin. The default is UTC.', type: string}
                topUps:
                  description: More hours for one period, as `gpu-spawner budget --top-up` adds them.
                  type: array
                  items:
                    type: object
                    required: [hours, at]
                    properties:
                      hours: {type: number, minimum: 0}
                      at: {description: Any moment in that period., type: string, format: date-time}
                      user: {description: The default is everybody., type: string}
            status:
              description: What has been spent. `gpu-spawner budget` shows the present figures.
              type: object
              x-kubernetes-preserve-unknown-fields: true
