# Generated from the models in slurmtune_api by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: slurmprofiles.slurmtune.dev
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
spec:
  group: slurmtune.dev
  scope: Cluster
  names:
    kind: SlurmProfile
    singular: slurmprofile
    plural: slurmprofiles
    categories:
    - slurmtune
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Slurm
      type: string
      jsonPath: .status.slurmVersion
    - name: API
      type: string
      jsonPath: .status.apiVersion
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: A Slurm cluster, its storage, and the namespaces that may use it.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: The cluster's settings.
            required:
            - slurm
            - tenants
            - storage
            type: object
            x-kubernetes-validations:
            - message: tenants must list each namespace once
              rule: self.tenants.all(a, self.tenants.exists_one(b, b.__namespace__ == a.__namespace__))
            - message: slurm.tokenSecretRef serves one user, so all tenants must name the same; use jwtKeySecretRef for more
              rule: '!has(self.slurm.tokenSecretRef) || self.tenants.all(t, t.user == self.tenants[0].user)'
            properties:
              slurm:
                description: How to reach Slurm.
                type: object
                x-kubernetes-validations:
                - message: set exactly one of jwtKeySecretRef and tokenSecretRef
                  rule: has(self.jwtKeySecretRef) != has(self.tokenSecretRef)
                - message: set url, unless backend is pyslurm
                  rule: has(self.url) != (has(self.backend) && self.backend == 'pyslurm')
                properties:
                  backend:
                    description: "rest talks to slurmrestd. pyslurm talks to the controller in the operator's own slurm.conf. Default: rest."
                    enum:
                    - rest
                    - pyslurm
                    type: string
                  url:
                    description: The address of slurmrestd.
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be a URL such as http://slurm:6820
                      rule: self.matches(r'^(https?://[^\s/@]+(/\S*)?)$')
                  caBundle:
                    description: "The CA certificates for an https URL, as PEM or as PEM in base64. Default: the system's."
                    maxLength: 65536
                    minLength: 1
                    type: string
                  jwtKeySecretRef:
                    description: Slurm's HS256 key. The operator signs a short-lived token for each tenant's user; jobs never see the key.
                    required:
                    - namespace
                    - name
                    - key
                    type: object
                    properties:
                      namespace:
                        description: The Secret's namespace.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be a Kubernetes name: lower-case letters, digits, - and .'
                          rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be a Kubernetes name: lower-case letters, digits, - and .'
                          rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                      key:
                        description: The key in that Secret.
                        maxLength: 253
                        minLength: 1
                        type: string
                  tokenSecretRef:
                    description: A ready-made token, which serves one user. It is read again when it changes.
                    required:
                    - namespace
                    - name
                    - key
                    type: object
                    properties:
                      namespace:
                        description: The Secret's namespace.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be a Kubernetes name: lower-case letters, digits, - and .'
                          rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be a Kubernetes name: lower-case letters, digits, - and .'
                          rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                      key:
                        description: The key in that Secret.
                        maxLength: 253
                        minLength: 1
                        type: string
              tenants:
                description: Which namespaces may run here, and as whom. A namespace that is not listed gets nothing.
                items:
                  required:
                  - namespace
                  - user
                  type: object
                  properties:
                    namespace:
                      description: Runs in this namespace may use the profile.
                      maxLength: 63
                      type: string
                      x-kubernetes-validations:
                      - message: 'must be a Kubernetes name: lower-case letters, digits, - and .'
                        rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                    user:
                      description: The Slurm user that their jobs run as. Whoever can create a run there has that user's access.
                      maxLength: 128
                      type: string
                      x-kubernetes-validations:
                      - message: must be a user name
                        rule: self.matches(r'^(\w[\w.@-]*)$')
                    account:
                      description: "The Slurm account to charge. Default: the user's."
                      maxLength: 128
                      minLength: 1
                      type: string
                    access:
                      description: "How this namespace's command line reaches files. Default: the profile's."
                      type: object
                      x-kubernetes-validations:
                      - message: set exactly one of ssh and pod
                        rule: has(self.ssh) != has(self.pod)
                      properties:
                        ssh:
                          description: A host with the cluster's storage, reached with each person's own ssh settings. {user} is filled in.
                          maxLength: 256
                          type: string
                          x-kubernetes-validations:
                          - message: must be a host as ssh takes it, such as login or {user}@login
                            rule: self.matches(r'^([\w{][\w.@:/{}\[\]-]*)$')
                        pod:
                          description: A Pod with the cluster's storage, reached by kubectl exec.
                          required:
                          - namespace
                          type: object
                          x-kubernetes-validations:
                          - message: set selector or name
                            rule: has(self.selector) || has(self.name)
                          properties:
                            namespace:
                              description: The Pod's namespace.
                              maxLength: 253
                              type: string
                              x-kubernetes-validations:
                              - message: 'must be a Kubernetes name: lower-case letters, digits, - and .'
                                rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                            selector:
                              additionalProperties:
                                type: string
                              description: The labels of Pods that have the cluster's storage, such as login nodes. The first that is ready is used.
                              maxProperties: 16
                              minProperties: 1
                              type: object
                            name:
                              description: One such Pod. Beside selector, it serves whoever may not list Pods.
                              maxLength: 253
                              type: string
                              x-kubernetes-validations:
                              - message: 'must be a Kubernetes name: lower-case letters, digits, - and .'
                                rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                            container:
                              description: "The container to enter. Default: the Pod's first."
                              maxLength: 253
                              type: string
                              x-kubernetes-validations:
                              - message: 'must be a Kubernetes name: lower-case letters, digits, - and .'
                                rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                            root:
                              description: Where the container has the cluster's root folder, such as Soperator's /mnt/jail. With it, commands run there as the tenant's user, for which the container must be root. Without it, they run as the container's own user.
                              maxLength: 512
                              type: string
                              x-kubernetes-validations:
                              - message: must be an absolute path with no colon, backslash or control character
                                rule: self.matches(r'^(/[^\x00-\x1f\\:]*)$')
                    limits:
                      description: What the namespace may use.
                      type: object
                      properties:
                        maxGpus:
                          description: The most GPUs that the namespace's jobs hold or queue for at once. Further runs wait, oldest first.
                          maximum: 65536
                          minimum: 0
                          type: integer
                        maxJobs:
                          description: The most jobs that the namespace has in Slurm at once. Further runs wait, oldest first.
                          maximum: 1000000
                          minimum: 1
                          type: integer
                        maxRunGpuHours:
                          description: The budget of a run that sets none, or a higher one.
                          exclusiveMinimum: true
                          minimum: 0
                          type: number
                        qos:
                          description: The only QoS that runs may name. The first stands in for a default that is not among them.
                          items:
                            maxLength: 128
                            type: string
                            x-kubernetes-validations:
                            - message: must be one name, with no space or comma
                              rule: self.matches(r'^([^\s,\x00]+)$')
                          maxItems: 32
                          type: array
                maxItems: 256
                type: array
              storage:
                description: Folders on the cluster's shared storage.
                required:
                - root
                type: object
                properties:
                  root:
                    description: Where results and logs go. All nodes must share it. {user} is filled in, here and below.
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be an absolute path with no colon, backslash or control character
                      rule: self.matches(r'^(/[^\x00-\x1f\\:]*)$')
                  scratch:
                    description: 'Where checkpoints go. All nodes must share it. Default: root.'
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be an absolute path with no colon, backslash or control character
                      rule: self.matches(r'^(/[^\x00-\x1f\\:]*)$')
                  cache:
                    description: 'Where downloads and tokenised data go. All nodes must share it. Default: .cache-{user} under root.'
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be an absolute path with no colon, backslash or control character
                      rule: self.matches(r'^(/[^\x00-\x1f\\:]*)$')
                  nodeLocal:
                    description: A folder on each node's own disk. Training copies its tokens there, and leaves nothing behind.
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be an absolute path with no colon, backslash or control character
                      rule: self.matches(r'^(/[^\x00-\x1f\\:]*)$')
                  quota:
                    description: The most that one run may have on disk at once. A plan that exceeds it fails in prepare.
                    maxLength: 16
                    type: string
                    x-kubernetes-validations:
                    - message: must be a size such as 512Mi or 40Gi
                      rule: self.matches(r'^([1-9][0-9]{0,6}(\.[0-9]{1,3})?[MGT]i?)$')
              runtime:
                description: 'The Python that jobs run in. Default: managed.'
                type: object
                x-kubernetes-validations:
                - message: set at most one of managed, python and image
                  rule: '[has(self.managed), has(self.python), has(self.image)].filter(given, given).size() <= 1'
                - message: mounts applies only to image
                  rule: '!has(self.mounts) || self.mounts.size() == 0 || has(self.image)'
                properties:
                  managed:
                    description: 'The default: prepare builds the locked environment in storage.cache, once.'
                    type: object
                    properties:
                      cuda:
                        description: "The build of torch. 13.0 and 13.2 need NVIDIA's driver 580 or later. With an older one, take 12.6, or 12.9 for Blackwell GPUs. Default: 13.0."
                        enum:
                        - '12.6'
                        - '12.9'
                        - '13.0'
                        - '13.2'
                        - cpu
                        type: string
                      torchWheels:
                        description: "A page or folder with torch's wheels, as for pip --find-links. Default: the package index for 13.0, and PyTorch's own site for the others."
                        maxLength: 512
                        type: string
                        x-kubernetes-validations:
                        - message: must be a URL or a path
                          rule: self.matches(r'^((/|https?://)\S*)$')
                  python:
                    description: A Python, 3.11 or later, that has the packages of the trainer extra. {user} is filled in.
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be an absolute path with no colon, backslash or control character
                      rule: self.matches(r'^(/[^\x00-\x1f\\:]*)$')
                  image:
                    description: 'An image with those packages: REGISTRY#NAME:TAG, docker://REGISTRY/NAME:TAG, or the path of a .sqsh or .sif file. pyxis starts it where srun has that, and otherwise Apptainer. A .sif always goes to Apptainer.'
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be an image as pyxis takes it
                      rule: self.matches(r'^([^\s\x00]+)$')
                  mounts:
                    description: Folders that the image needs besides the profile's storage and the paths in a run. {user} is filled in.
                    items:
                      maxLength: 512
                      type: string
                      x-kubernetes-validations:
                      - message: must be an absolute path with no colon, backslash or control character
                        rule: self.matches(r'^(/[^\x00-\x1f\\:]*)$')
                    maxItems: 32
                    type: array
                  vllmPython:
                    description: 'A Python that has vLLM, for endpoints. Default: prepare builds one in storage.cache, once.'
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be an absolute path with no colon, backslash or control character
                      rule: self.matches(r'^(/[^\x00-\x1f\\:]*)$')
                  nodePython:
                    description: "For managed and image: the nodes' own Python, 3.11 or later, which starts each job. Default: python3 on PATH."
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: must be an absolute path with no colon, backslash or control character
                      rule: self.matches(r'^(/[^\x00-\x1f\\:]*)$')
              gpus:
                description: The cluster's GPUs.
                type: object
                properties:
                  type:
                    description: What the GPUs are, such as H200, for messages and estimates. To choose among kinds, use scheduling.
                    maxLength: 64
                    minLength: 1
                    type: string
                  perNode:
                    description: 'GPUs in one node. Default: 8.'
                    maximum: 1024
                    minimum: 1
                    type: integer
                  memory:
                    description: The memory of one GPU. With it, a model that cannot fit is refused before GPUs are asked for.
                    maxLength: 16
                    type: string
                    x-kubernetes-validations:
                    - message: must be a size such as 512Mi or 40Gi
                      rule: self.matches(r'^([1-9][0-9]{0,6}(\.[0-9]{1,3})?[MGT]i?)$')
                  pricePerHour:
                    description: The price of one GPU hour, for status.cost.
                    minimum: 0
                    type: number
                  emulated:
                    description: 'Compute on CPUs, for test clusters whose GPUs are not real. Without it, a GPU job that finds none fails. Default: false.'
                    type: boolean
              resources:
                description: Defaults for runs.
                type: object
                properties:
                  cpusPerGpu:
                    description: "CPU cores for each GPU; a job with no GPU gets one such share. Default: the profile's, or 4; prepare's is 2."
                    maximum: 1024
                    minimum: 1
                    type: integer
                  memoryPerGpu:
                    description: "Host memory for each GPU; a job with no GPU gets one such share. Default: the profile's, or 16Gi; prepare's is 10Gi."
                    maxLength: 16
                    type: string
                    x-kubernetes-validations:
                    - message: must be a size such as 512Mi or 40Gi
                      rule: self.matches(r'^([1-9][0-9]{0,6}(\.[0-9]{1,3})?[MGT]i?)$')
                  timeLimit:
                    description: "The limit for one attempt, in whole minutes. Training that reaches it saves and goes on in a new job. Default: the profile's, or what the partition and QoS give, up to a day."
                    maxLength: 24
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 1h30m
                      rule: self.matches(r'^([1-9][0-9]{0,4}[dhms]([0-9]{1,4}[hms]){0,3})$')
              scheduling:
                description: Defaults for runs. Its exclude always applies.
                type: object
                properties:
                  partitions:
                    description: "Partitions that the job may start in. Default: the cluster's."
                    items:
                      maxLength: 128
                      type: string
                      x-kubernetes-validations:
                      - message: must be one name, with no space or comma
                        rule: self.matches(r'^([^\s,\x00]+)$')
                    maxItems: 32
                    type: array
                  qos:
                    description: "The quality of service. Default: the Slurm user's."
                    maxLength: 128
                    type: string
                    x-kubernetes-validations:
                    - message: must be one name, with no space or comma
                      rule: self.matches(r'^([^\s,\x00]+)$')
                  exclude:
                    description: Nodes to stay off, such as node-[0-1]. The profile's are always added.
                    items:
                      maxLength: 512
                      type: string
                      x-kubernetes-validations:
                      - message: must be a node name, or a range such as node-[0-3]
                        rule: self.matches(r'^([\w.,\[\]-]+)$')
                    maxItems: 64
                    type: array
                  constraint:
                    description: Features that the nodes must have, as for sbatch --constraint.
                    maxLength: 512
                    minLength: 1
                    type: string
                  reservation:
                    description: The reservation to run in.
                    maxLength: 128
                    type: string
                    x-kubernetes-validations:
                    - message: must be one name, with no space or comma
                      rule: self.matches(r'^([^\s,\x00]+)$')
                  mail:
                    description: Mail from Slurm.
                    required:
                    - user
                    type: object
                    properties:
                      user:
                        description: The address that Slurm writes to.
                        maxLength: 128
                        type: string
                        x-kubernetes-validations:
                        - message: must be one name, with no space or comma
                          rule: self.matches(r'^([^\s,\x00]+)$')
                      events:
                        description: 'When Slurm writes. RESULT: once, when the run has succeeded or has failed for good. The others: for each job of the run. Default: ["FAIL"].'
                        items:
                          enum:
                          - BEGIN
                          - END
                          - FAIL
                          - RESULT
                          type: string
                        maxItems: 4
                        minItems: 1
                        type: array
              env:
                description: Environment variables for every job. Set PATH if srun and scontrol are not in a standard place.
                items:
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: set exactly one of value and valueFrom
                    rule: has(self.value) != has(self.valueFrom)
                  properties:
                    name:
                      description: The variable's name.
                      maxLength: 128
                      type: string
                      x-kubernetes-validations:
                      - message: "must be a variable's name: letters, digits and _"
                        rule: self.matches(r'^([A-Za-z_][A-Za-z0-9_]*)$')
                      - message: must not start with SLURMTUNE_, which is reserved
                        rule: "!self.startsWith('SLURMTUNE_')"
                    value:
                      description: Its value, passed as it stands. Only a search path may name itself, as in /opt/bin:$PATH, to extend the profile's value.
                      maxLength: 16384
                      type: string
                    valueFrom:
                      description: Where its value comes from.
                      required:
                      - secretKeyRef
                      type: object
                      properties:
                        secretKeyRef:
                          description: Takes the value from a Secret. The run waits until it exists.
                          required:
                          - name
                          - key
                          type: object
                          properties:
                            name:
                              description: A Secret in the same namespace.
                              maxLength: 253
                              type: string
                              x-kubernetes-validations:
                              - message: 'must be a Kubernetes name: lower-case letters, digits, - and .'
                                rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                            key:
                              description: The key in that Secret.
                              maxLength: 253
                              minLength: 1
                              type: string
                maxItems: 64
                type: array
              sourceFiles:
                description: Files on the nodes that bash sources in order as each job starts, such as the site's NCCL setup, or a file with `module load`. {user} is filled in.
                items:
                  maxLength: 512
                  type: string
                  x-kubernetes-validations:
                  - message: must be an absolute path with no colon, backslash or control character
                    rule: self.matches(r'^(/[^\x00-\x1f\\:]*)$')
                maxItems: 16
                type: array
              offline:
                description: 'Compute nodes have no network. Jobs never try it, and read what `slurmtune fetch` has put in storage.cache. Default: false.'
                type: boolean
              prepare:
                description: Placement of the prepare stage, which needs no GPU.
                type: object
                properties:
                  resources:
                    description: Overrides the run's and the profile's resources for this stage.
                    type: object
                    properties:
                      cpusPerGpu:
                        description: "CPU cores for each GPU; a job with no GPU gets one such share. Default: the profile's, or 4; prepare's is 2."
                        maximum: 1024
                        minimum: 1
                        type: integer
                      memoryPerGpu:
                        description: "Host memory for each GPU; a job with no GPU gets one such share. Default: the profile's, or 16Gi; prepare's is 10Gi."
                        maxLength: 16
                        type: string
                        x-kubernetes-validations:
                        - message: must be a size such as 512Mi or 40Gi
                          rule: self.matches(r'^([1-9][0-9]{0,6}(\.[0-9]{1,3})?[MGT]i?)$')
                      timeLimit:
                        description: "The limit for one attempt, in whole minutes. Training that reaches it saves and goes on in a new job. Default: the profile's, or what the partition and QoS give, up to a day."
                        maxLength: 24
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 15m or 1h30m
                          rule: self.matches(r'^([1-9][0-9]{0,4}[dhms]([0-9]{1,4}[hms]){0,3})$')
                  scheduling:
                    description: Overrides the run's and the profile's scheduling for this stage. With partitions of its own, the stage inherits no constraint or reservation.
                    type: object
                    properties:
                      partitions:
                        description: "Partitions that the job may start in. Default: the cluster's."
                        items:
                          maxLength: 128
                          type: string
                          x-kubernetes-validations:
                          - message: must be one name, with no space or comma
                            rule: self.matches(r'^([^\s,\x00]+)$')
                        maxItems: 32
                        type: array
                      qos:
                        description: "The quality of service. Default: the Slurm user's."
                        maxLength: 128
                        type: string
                        x-kubernetes-validations:
                        - message: must be one name, with no space or comma
                          rule: self.matches(r'^([^\s,\x00]+)$')
                      exclude:
                        description: Nodes to stay off, such as node-[0-1]. The profile's are always added.
                        items:
                          maxLength: 512
                          type: string
                          x-kubernetes-validations:
                          - message: must be a node name, or a range such as node-[0-3]
                            rule: self.matches(r'^([\w.,\[\]-]+)$')
                        maxItems: 64
                        type: array
                      constraint:
                        description: Features that the nodes must have, as for sbatch --constraint.
                        maxLength: 512
                        minLength: 1
                        type: string
                      reservation:
                        description: The reservation to run in.
                        maxLength: 128
                        type: string
                        x-kubernetes-validations:
                        - message: must be one name, with no space or comma
                          rule: self.matches(r'^([^\s,\x00]+)$')
                      mail:
                        description: Mail from Slurm.
                        required:
                        - user
                        type: object
                        properties:
                          user:
                            description: The address that Slurm writes to.
                            maxLength: 128
                            type: string
                            x-kubernetes-validations:
                            - message: must be one name, with no space or comma
                              rule: self.matches(r'^([^\s,\x00]+)$')
                          events:
                            description: 'When Slurm writes. RESULT: once, when the run has succeeded or has failed for good. The others: for each job of the run. Default: ["FAIL"].'
                            items:
                              enum:
                              - BEGIN
                              - END
                              - FAIL
                              - RESULT
                              type: string
                            maxItems: 4
                            minItems: 1
                            type: array
              evaluate:
                description: Placement of the evaluate stage, which takes the fewest GPUs that hold the model.
                type: object
                properties:
                  resources:
                    description: Overrides the run's and the profile's resources for this stage.
                    type: object
                    properties:
                      cpusPerGpu:
                        description: "CPU cores for each GPU; a job with no GPU gets one such share. Default: the profile's, or 4; prepare's is 2."
                        maximum: 1024
                        minimum: 1
                        type: integer
                      memoryPerGpu:
                        description: "Host memory for each GPU; a job with no GPU gets one such share. Default: the profile's, or 16Gi; prepare's is 10Gi."
                        maxLength: 16
                        type: string
                        x-kubernetes-validations:
                        - message: must be a size such as 512Mi or 40Gi
                          rule: self.matches(r'^([1-9][0-9]{0,6}(\.[0-9]{1,3})?[MGT]i?)$')
                      timeLimit:
                        description: "The limit for one attempt, in whole minutes. Training that reaches it saves and goes on in a new job. Default: the profile's, or what the partition and QoS give, up to a day."
                        maxLength: 24
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 15m or 1h30m
                          rule: self.matches(r'^([1-9][0-9]{0,4}[dhms]([0-9]{1,4}[hms]){0,3})$')
                  scheduling:
                    description: Overrides the run's and the profile's scheduling for this stage. With partitions of its own, the stage inherits no constraint or reservation.
                    type: object
                    properties:
                      partitions:
                        description: "Partitions that the job may start in. Default: the cluster's."
                        items:
                          maxLength: 128
                          type: string
                          x-kubernetes-validations:
                          - message: must be one name, with no space or comma
                            rule: self.matches(r'^([^\s,\x00]+)$')
                        maxItems: 32
                        type: array
                      qos:
                        description: "The quality of service. Default: the Slurm user's."
                        maxLength: 128
                        type: string
                        x-kubernetes-validations:
                        - message: must be one name, with no space or comma
                          rule: self.matches(r'^([^\s,\x00]+)$')
                      exclude:
                        description: Nodes to stay off, such as node-[0-1]. The profile's are always added.
                        items:
                          maxLength: 512
                          type: string
                          x-kubernetes-validations:
                          - message: must be a node name, or a range such as node-[0-3]
                            rule: self.matches(r'^([\w.,\[\]-]+)$')
                        maxItems: 64
                        type: array
                      constraint:
                        description: Features that the nodes must have, as for sbatch --constraint.
                        maxLength: 512
                        minLength: 1
                        type: string
                      reservation:
                        description: The reservation to run in.
                        maxLength: 128
                        type: string
                        x-kubernetes-validations:
                        - message: must be one name, with no space or comma
                          rule: self.matches(r'^([^\s,\x00]+)$')
                      mail:
                        description: Mail from Slurm.
                        required:
                        - user
                        type: object
                        properties:
                          user:
                            description: The address that Slurm writes to.
                            maxLength: 128
                            type: string
                            x-kubernetes-validations:
                            - message: must be one name, with no space or comma
                              rule: self.matches(r'^([^\s,\x00]+)$')
                          events:
                            description: 'When Slurm writes. RESULT: once, when the run has succeeded or has failed for good. The others: for each job of the run. Default: ["FAIL"].'
                            items:
                              enum:
                              - BEGIN
                              - END
                              - FAIL
                              - RESULT
                              type: string
                            maxItems: 4
                            minItems: 1
                            type: array
              stopGrace:
                description: 'How long before its time limit a job is told to save, and how long a job that is stopped has to do so. Default: 5m.'
                maxLength: 24
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 15m or 1h30m
                  rule: self.matches(r'^([1-9][0-9]{0,4}[dhms]([0-9]{1,4}[hms]){0,3})$')
              hangTimeout:
                description: 'A GPU job that shows no progress for this long is ended and resumed. Loading and saving get a tenth of a second for each megabyte on top. Default: 20m.'
                maxLength: 24
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 15m or 1h30m
                  rule: self.matches(r'^([1-9][0-9]{0,4}[dhms]([0-9]{1,4}[hms]){0,3})$')
              access:
                description: How the command line reaches the cluster's files.
                type: object
                x-kubernetes-validations:
                - message: set exactly one of ssh and pod
                  rule: has(self.ssh) != has(self.pod)
                properties:
                  ssh:
                    description: A host with the cluster's storage, reached with each person's own ssh settings. {user} is filled in.
                    maxLength: 256
                    type: string
                    x-kubernetes-validations:
                    - message: must be a host as ssh takes it, such as login or {user}@login
                      rule: self.matches(r'^([\w{][\w.@:/{}\[\]-]*)$')
                  pod:
                    description: A Pod with the cluster's storage, reached by kubectl exec.
                    required:
                    - namespace
                    type: object
                    x-kubernetes-validations:
                    - message: set selector or name
                      rule: has(self.selector) || has(self.name)
                    properties:
                      namespace:
                        description: The Pod's namespace.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be a Kubernetes name: lower-case letters, digits, - and .'
                          rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                      selector:
                        additionalProperties:
                          type: string
                        description: The labels of Pods that have the cluster's storage, such as login nodes. The first that is ready is used.
                        maxProperties: 16
                        minProperties: 1
                        type: object
                      name:
                        description: One such Pod. Beside selector, it serves whoever may not list Pods.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be a Kubernetes name: lower-case letters, digits, - and .'
                          rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                      container:
                        description: "The container to enter. Default: the Pod's first."
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be a Kubernetes name: lower-case letters, digits, - and .'
                          rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                      root:
                        description: Where the container has the cluster's root folder, such as Soperator's /mnt/jail. With it, commands run there as the tenant's user, for which the container must be root. Without it, they run as the container's own user.
                        maxLength: 512
                        type: string
                        x-kubernetes-validations:
                        - message: must be an absolute path with no colon, backslash or control character
                          rule: self.matches(r'^(/[^\x00-\x1f\\:]*)$')
          status:
            description: Whether the operator can reach Slurm.
            type: object
            properties:
              slurmVersion:
                description: Slurm's release.
                type: string
              apiVersion:
                description: The version of slurmrestd's API in use.
                type: string
              conditions:
                description: "Ready: Slurm answers with the profile's credentials."
                items:
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                  type: object
                  properties:
                    type:
                      description: What the condition is about.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, in a sentence.
                      type: string
                    lastTransitionTime:
                      description: When status last changed.
                      format: date-time
                      type: string
                type: array
              observedGeneration:
                description: 'The generation of the spec that this status is about. Default: -1.'
                type: integer
            default:
              observedGeneration: -1
