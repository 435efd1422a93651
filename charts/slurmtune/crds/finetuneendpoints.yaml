# Generated from the models in slurmtune_api by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: finetuneendpoints.slurmtune.dev
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
spec:
  group: slurmtune.dev
  scope: Namespaced
  names:
    kind: FineTuneEndpoint
    singular: finetuneendpoint
    plural: finetuneendpoints
    categories:
    - slurmtune
    shortNames:
    - fte
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: State
      type: string
      jsonPath: .status.state
    - name: Reason
      type: string
      jsonPath: .status.reason
    - name: URL
      type: string
      jsonPath: .status.url
    - name: GPU-Hours
      type: string
      jsonPath: .status.display.gpuHours
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Job
      type: string
      jsonPath: .status.display.job
      priority: 1
    - name: Address
      type: string
      jsonPath: .status.address
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Serves the results of runs, and their base model, from a Slurm job, over the OpenAI API.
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
            description: What to serve, and where. An edit replaces the job.
            required:
            - apiKeySecretRef
            type: object
            x-kubernetes-validations:
            - message: set exactly one of runs and model
              rule: (has(self.runs) && self.runs.size() > 0) != has(self.model)
            - message: 'model needs trained weights in source: to serve a run, name it in runs'
              rule: '!has(self.model) || !(has(self.model.fromRun) || (has(self.model.fromScratch) && self.model.fromScratch))'
            - message: 'model.addTokens is for runs: a result brings its own tokens'
              rule: '!has(self.model) || !has(self.model.addTokens) || self.model.addTokens.size() == 0'
            - message: 'vllm needs a GPU: set engine to transformers, or raise resources.gpus'
              rule: (has(self.engine) && self.engine != 'vllm') || !has(self.resources) || !has(self.resources.gpus) || self.resources.gpus > 0
            - message: engineArgs applies only to vllm
              rule: "!has(self.engineArgs) || self.engineArgs.size() == 0 || !has(self.engine) || self.engine == 'vllm'"
            properties:
              profile:
                description: 'The SlurmProfile that says which cluster, user and storage to use. Default: default.'
                maxLength: 253
                type: string
                x-kubernetes-validations:
                - message: 'must be a Kubernetes name: lower-case letters, digits, - and .'
                  rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
              scheduling:
                description: "Where in the cluster the jobs queue. Default: the profile's."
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
              budget:
                description: A limit on what the jobs may spend. It holds even while the operator is down.
                type: object
                properties:
                  gpuHours:
                    description: "The most GPU hours: of a run's current recipe, or of a sweep's or an endpoint's life. Reaching it suspends the work at a checkpoint; raise it to go on."
                    exclusiveMinimum: true
                    minimum: 0
                    type: number
              retries:
                description: 'How often a crashed job is tried again. Preemptions, time limits and failed nodes spend none. Default: 3.'
                maximum: 100
                minimum: 0
                type: integer
              env:
                description: Environment variables for the jobs, such as HF_TOKEN. They override the profile's.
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
              runs:
                description: Runs of this namespace with one base model. Each is served by its name once all have succeeded, and a run that is retrained is followed. The base model is served by the name of its source.
                items:
                  maxLength: 253
                  type: string
                  x-kubernetes-validations:
                  - message: 'must be a Kubernetes name: lower-case letters, digits, - and .'
                    rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                maxItems: 16
                type: array
              model:
                description: "In place of runs: a model to serve by the name of its source. Its adapter is served by the endpoint's name."
                type: object
                x-kubernetes-validations:
                - message: revision applies to a Hub id, not to a path or URL
                  rule: "!has(self.revision) || (has(self.source) && !self.source.startsWith('/') && !self.source.contains('://'))"
                - message: set source or fromRun
                  rule: has(self.source) || has(self.fromRun)
                - message: set at most one of adapter, fromRun and fromScratch
                  rule: '[has(self.adapter), has(self.fromRun), has(self.fromScratch) && self.fromScratch].filter(x, x).size() < 2'
                properties:
                  source:
                    description: A Hugging Face Hub id, or the absolute path of a model's folder on the cluster.
                    maxLength: 1024
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be a Hub id such as org/name, or an absolute path on the cluster: slurmtune submit sends the files that relative paths name, and slurmtune push prints the path of one'
                      rule: self.matches(r'^(/[^\x00-\x1f]*|\w[\w.-]*(/\w[\w.-]*)?)$')
                  revision:
                    description: 'A branch, tag or commit on the Hub. It is pinned when the run is prepared. Default: main.'
                    maxLength: 255
                    minLength: 1
                    type: string
                  adapter:
                    description: A LoRA adapter of that model, as a Hub id or a path, to continue from or to score.
                    maxLength: 1024
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be a Hub id such as org/name, or an absolute path on the cluster: slurmtune submit sends the files that relative paths name, and slurmtune push prints the path of one'
                      rule: self.matches(r'^(/[^\x00-\x1f]*|\w[\w.-]*(/\w[\w.-]*)?)$')
                  fromRun:
                    description: A run in this namespace. This one waits for it to succeed, then continues from its result, with its template and LoRA shape. That result is the DPO reference and scores.base.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be a Kubernetes name: lower-case letters, digits, - and .'
                      rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                  tokenizer:
                    description: "A Hub id or a folder to take the tokenizer from. Default: the adapter's if it has one, or the model's."
                    maxLength: 1024
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be a Hub id such as org/name, or an absolute path on the cluster: slurmtune submit sends the files that relative paths name, and slurmtune push prints the path of one'
                      rule: self.matches(r'^(/[^\x00-\x1f]*|\w[\w.-]*(/\w[\w.-]*)?)$')
                  chatTemplate:
                    description: "A Hub id, a folder or a .jinja file to take the chat template from. Default: the tokenizer's, or a plain one."
                    maxLength: 1024
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be a Hub id such as org/name, or an absolute path on the cluster: slurmtune submit sends the files that relative paths name, and slurmtune push prints the path of one'
                      rule: self.matches(r'^(/[^\x00-\x1f]*|\w[\w.-]*(/\w[\w.-]*)?)$')
                  chatTemplateKwargs:
                    description: Variables for the chat template, such as enable_thinking. Training and scoring both use them.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  addTokens:
                    description: New tokens for the tokenizer. Their embeddings are trained, with LoRA too, and later runs inherit them.
                    items:
                      maxLength: 64
                      type: string
                    maxItems: 1024
                    type: array
                  fromScratch:
                    description: "Start from random weights in the source's architecture. Default: false."
                    type: boolean
                  trustRemoteCode:
                    description: 'Run the Python code that comes with the model. Default: false.'
                    type: boolean
              engine:
                description: 'vllm is fast, and needs GPUs. transformers is slower, serves every adapter, and also runs on CPUs. Default: vllm.'
                enum:
                - vllm
                - transformers
                type: string
              engineArgs:
                description: More options for vllm serve, such as --max-model-len=8192. They override slurmtune's own.
                items:
                  maxLength: 2048
                  type: string
                maxItems: 64
                type: array
              apiKeySecretRef:
                description: The key that every request must carry. A new value takes effect with the next job.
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
              idleTimeout:
                description: 'After this long with no request, the job ends and gives its GPUs back. Default: 1h.'
                maxLength: 24
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 15m or 1h30m
                  rule: self.matches(r'^([1-9][0-9]{0,4}[dhms]([0-9]{1,4}[hms]){0,3})$')
              resources:
                description: What the job asks Slurm for. At its time limit, another takes its place.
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
                  gpus:
                    description: 'GPUs of one node, over which the model is split; 0 serves on CPUs. Default: 1.'
                    maximum: 1024
                    minimum: 0
                    type: integer
              suspend:
                description: 'Ends the job and frees its GPUs. Set it back to false to serve again. Default: false.'
                type: boolean
          status:
            description: What has happened so far.
            type: object
            properties:
              state:
                description: The endpoint's phase. It is Serving only while its job answers health probes.
                enum:
                - Pending
                - Preparing
                - Queued
                - Starting
                - Serving
                - Suspended
                - Failed
                type: string
              reason:
                description: "One word for why it waits or failed: slurmtune's, or Slurm's own."
                type: string
              message:
                description: A sentence with the cause and what to do.
                type: string
              gpuHours:
                description: 'GPU hours of every job, the running one too. For a run, only those of this recipe. Default: 0.'
                type: number
              cost:
                description: Those hours at the profile's price.
                type: number
              totalGpuHours:
                description: "GPU hours over the resource's life, earlier recipes too. Default: 0."
                type: number
              logPath:
                description: The newest job's log on the cluster.
                type: string
              progress:
                description: How far the work has come.
                type: object
                properties:
                  step:
                    description: 'Optimiser steps done. Default: 0.'
                    exclusiveMaximum: true
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  totalSteps:
                    description: 'Optimiser steps in all. Default: 0.'
                    exclusiveMaximum: true
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  loss:
                    description: "The last step's loss: per answer token, or for dpo per pair."
                    type: number
                  holdoutLoss:
                    description: The latest validation loss, on some of the held-out rows.
                    type: number
                  tokensPerSecond:
                    description: Tokens a second, without padding, over all GPUs, in recent steps.
                    exclusiveMaximum: true
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  eta:
                    description: How much longer training will take at this rate.
                    type: string
                  activity:
                    description: What the job is doing when it is not taking steps.
                    type: string
                  gpuUtilization:
                    description: The share of recent time in which the GPUs ran kernels, from 0 to 1.
                    maximum: 1
                    minimum: 0
                    type: number
                  powerWatts:
                    description: What all the run's GPUs draw together.
                    exclusiveMaximum: true
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  curve:
                    description: 'The loss so far: the mean of each of up to 24 equal stretches of steps.'
                    items:
                      type: number
                    maxItems: 24
                    type: array
                  holdoutCurve:
                    description: Each measurement of holdoutLoss so far, as its step and its value.
                    items:
                      items:
                        type: number
                      maxItems: 2
                      minItems: 2
                      type: array
                    maxItems: 24
                    type: array
                  reward:
                    description: "For rft, which has no loss to show: the last step's mean reward."
                    maximum: 1
                    minimum: 0
                    type: number
                  holdoutReward:
                    description: The latest mean reward of greedy answers to held-out prompts.
                    maximum: 1
                    minimum: 0
                    type: number
                  rewardCurve:
                    description: Like curve, for reward.
                    items:
                      type: number
                    maxItems: 24
                    type: array
                  holdoutRewardCurve:
                    description: Like holdoutCurve, for holdoutReward.
                    items:
                      items:
                        type: number
                      maxItems: 2
                      minItems: 2
                      type: array
                    maxItems: 24
                    type: array
                  mixedGroups:
                    description: The share of the last step's prompts whose answers got different rewards. Only those teach anything.
                    maximum: 1
                    minimum: 0
                    type: number
                  answerTokens:
                    description: The mean length of the answers that the last step sampled.
                    type: number
                  cappedAnswers:
                    description: The share of those that reached maxNewTokens without ending.
                    maximum: 1
                    minimum: 0
                    type: number
                  warning:
                    description: Set when GPUs sit idle, one rank is a straggler, or rewards give no signal.
                    type: string
              failure:
                description: Where the last failure began.
                type: object
                properties:
                  stage:
                    description: The stage that failed.
                    enum:
                    - prepare
                    - train
                    - evaluate
                    - serve
                    type: string
                  node:
                    description: The node of the first rank that failed.
                    pattern: ^[\w.-]{1,128}$
                    type: string
                  rank:
                    description: The first rank that failed.
                    exclusiveMaximum: true
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  exitCode:
                    description: The job's exit code.
                    type: integer
                  exception:
                    description: The exception or signal that ended that rank.
                    type: string
                  location:
                    description: 'Where: a line of the data, or of the code.'
                    type: string
              jobs:
                description: The newest 20 Slurm jobs, oldest first.
                items:
                  required:
                  - id
                  - name
                  - sequence
                  - stage
                  - attempt
                  - recipe
                  - user
                  - gpus
                  - submitTime
                  type: object
                  properties:
                    id:
                      description: Slurm's job id.
                      type: integer
                    name:
                      description: Slurm's job name.
                      type: string
                    sequence:
                      description: The job's place among all jobs of this resource.
                      type: integer
                    stage:
                      description: The stage that it runs.
                      enum:
                      - prepare
                      - train
                      - evaluate
                      - serve
                      type: string
                    attempt:
                      description: Which try at that stage it is, for its recipe.
                      type: integer
                    recipe:
                      description: A digest of the recipe that it was submitted with.
                      type: string
                    user:
                      description: The Slurm user that it runs as.
                      type: string
                    state:
                      description: "Slurm's state, or LOST if Slurm forgot the job before its end was seen. Default: PENDING."
                      type: string
                    reason:
                      description: Slurm's reason, while the job waits.
                      type: string
                    outcome:
                      description: 'How it ended: Completed, Stopped, or the reason of its failure.'
                      type: string
                    gpus:
                      description: GPUs that it holds.
                      type: integer
                    gpuHours:
                      description: 'GPUs times the time that Slurm allocated. Default: 0.'
                      type: number
                    lostGpuHours:
                      description: 'Of an interrupted job: the hours that went into no step that was kept. Known once the next job trains.'
                      type: number
                    firstStep:
                      description: The step that it resumed from.
                      type: integer
                    stepSeconds:
                      description: The mean time of its steps.
                      type: number
                    nodes:
                      description: Nodes that it ran on.
                      type: string
                    submitTime:
                      description: When it was submitted.
                      format: date-time
                      type: string
                    expectedStartTime:
                      description: When Slurm expects it to start, while it waits.
                      format: date-time
                      type: string
                    startTime:
                      description: When it started.
                      format: date-time
                      type: string
                    endTime:
                      description: When it ended.
                      format: date-time
                      type: string
                    open:
                      description: What the operator needs until the job's outcome and hours are settled.
                      required:
                      - connection
                      - timeLimitMinutes
                      - stopGraceSeconds
                      - placement
                      type: object
                      properties:
                        connection:
                          description: Where and as whom the job was submitted, so that no edit can orphan it.
                          required:
                          - user
                          type: object
                          properties:
                            slurm:
                              description: The endpoint and its credentials. Absent without Kubernetes, where Slurm's commands run as the caller.
                              type: object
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
                                    name:
                                      description: The Secret's name.
                                      maxLength: 253
                                      type: string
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
                                    name:
                                      description: The Secret's name.
                                      maxLength: 253
                                      type: string
                                    key:
                                      description: The key in that Secret.
                                      maxLength: 253
                                      minLength: 1
                                      type: string
                            user:
                              description: The Slurm user.
                              type: string
                        profile:
                          description: The profile whose limits it counts against.
                          type: string
                        seal:
                          description: An HMAC that proves the operator wrote the connection.
                          type: string
                        timeLimitMinutes:
                          description: The longest that the job may run.
                          type: integer
                        stopGraceSeconds:
                          description: How long the job has to save when it is stopped.
                          type: integer
                        pricePerHour:
                          description: The price of a GPU hour when it was submitted.
                          type: number
                        budget:
                          description: The run's budget when it was submitted.
                          type: number
                        shortenedFor:
                          description: The lower budget for which its time limit was cut.
                          type: number
                        placement:
                          description: A digest of the placement that it was submitted with.
                          type: string
                        recovers:
                          description: 'The job only reads how the one before it ended, because Slurm no longer knows. Default: false.'
                          type: boolean
                        slurmSubmitTime:
                          description: When Slurm took the job. It tells the job from another with the same id, even after a rename.
                          format: date-time
                          type: string
                        stopRequestedAt:
                          description: When the operator decided to stop it.
                          format: date-time
                          type: string
                        exitCode:
                          description: Slurm's exit code, while the report that goes with it is read from disk.
                          type: integer
                type: array
              mails:
                description: With RESULT in scheduling.mail.events, the newest 5 result mails, oldest first.
                items:
                  required:
                  - sequence
                  - result
                  - user
                  - profile
                  - time
                  type: object
                  properties:
                    sequence:
                      description: The mail's place among all result mails of this resource.
                      type: integer
                    result:
                      description: What its subject says, such as Succeeded or Failed-GateFailed.
                      type: string
                    user:
                      description: The address that it goes to.
                      type: string
                    profile:
                      description: The profile whose Slurm sends it.
                      type: string
                    time:
                      description: When the work ended.
                      format: date-time
                      type: string
                    state:
                      description: 'Sent means that its job has ended, which is when Slurm calls its mail program. Default: Waiting.'
                      enum:
                      - Waiting
                      - Sending
                      - Sent
                      - NotSent
                      type: string
                    jobId:
                      description: The Slurm job whose end sends it.
                      type: integer
                    message:
                      description: Why it waits, or was not sent.
                      type: string
                type: array
              conditions:
                description: Ready once succeeded, or while serving; Reconciling while work goes on; Stalled when failed or out of budget; Suspended; SlurmReachable, which is False during an outage; Stale once a fromRun has been retrained.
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
              display:
                description: Values formatted for kubectl get.
                type: object
                properties:
                  progress:
                    description: The PROGRESS column.
                    type: string
                  gpuHours:
                    description: The GPU-HOURS column.
                    type: string
                  accuracy:
                    description: Token accuracy. The ACCURACY column has the headline.
                    type: string
                  validCalls:
                    description: The VALID-CALLS column.
                    type: string
                  job:
                    description: The JOB column.
                    type: string
              work:
                description: The operator's internal state. It is no part of the API.
                type: object
                properties:
                  inputs:
                    description: The spec that the work so far belongs to. An edit shows as a difference from it.
                    type: object
                    properties:
                      recipe:
                        description: A digest of the recipe, or of all that an endpoint's job is started with.
                        type: string
                      evaluation:
                        description: A digest of the evaluation and the output, or of the results that an endpoint serves.
                        type: string
                      placement:
                        description: A digest of the placement.
                        type: string
                      rerun:
                        description: The last value of the rerun annotation.
                        type: string
                      finish:
                        description: Whether spec.finish is set.
                        type: boolean
                  next:
                    description: 'The stage to run, or to finish. Default: prepare.'
                    enum:
                    - prepare
                    - train
                    - evaluate
                    - serve
                    - done
                    type: string
                  pinned:
                    description: 'Prepare keeps the fingerprint, and reads no input again. Default: false.'
                    type: boolean
                  site:
                    description: A digest of the cluster, user and storage where the run was prepared.
                    type: string
                  directory:
                    description: The run's folder there.
                    type: string
                  code:
                    description: The copy of the trainer that prepare stored with the run.
                    type: string
                  parent:
                    description: What model.fromRun stood for when this run began.
                    required:
                    - fingerprint
                    - directory
                    type: object
                    properties:
                      fingerprint:
                        description: The result of another run.
                        type: string
                      directory:
                        description: The folder of that run.
                        type: string
                  teacher:
                    description: The same for distill.teacher.fromRun.
                    required:
                    - fingerprint
                    - directory
                    type: object
                    properties:
                      fingerprint:
                        description: The result of another run.
                        type: string
                      directory:
                        description: The folder of that run.
                        type: string
                  served:
                    additionalProperties:
                      required:
                      - fingerprint
                      - directory
                      type: object
                      properties:
                        fingerprint:
                          description: The result of another run.
                          type: string
                        directory:
                          description: The folder of that run.
                          type: string
                    description: The newest result of each run of an endpoint.
                    type: object
                  base:
                    description: The name under which an endpoint serves their base model.
                    type: string
                  scoringGpus:
                    description: 'How many GPUs evaluate needs: none if it has only to grade, merge or push. Default: 1.'
                    type: integer
                  failedGate:
                    description: The gate's verdict before the last edit, for history.
                    type: string
                  attempts:
                    additionalProperties:
                      type: integer
                    description: Jobs submitted for each stage of the current recipe.
                    type: object
                  checkpointStep:
                    description: 'The newest checkpoint that a job has reported. Default: 0.'
                    type: integer
                  spentBudget:
                    description: The budget that a job ran up against.
                    type: number
                  setbacks:
                    description: 'The retry state: failures and back-off since the last edit.'
                    type: object
                    properties:
                      counts:
                        additionalProperties:
                          type: integer
                        description: How often each reason has ended a job since the last progress.
                        type: object
                      furthestStep:
                        description: 'The highest checkpoint so far. Training that has fallen back makes no progress until it is past this. Default: 0.'
                        type: integer
                      nodeStrikes:
                        additionalProperties:
                          type: integer
                        description: How many failed jobs each node is blamed for.
                        type: object
                      last:
                        description: Why the last job has to be repeated.
                        required:
                        - reason
                        - message
                        type: object
                        properties:
                          reason:
                            description: The cause, as one CamelCase word.
                            type: string
                          message:
                            description: A sentence with the cause and what to do.
                            type: string
                      retryAt:
                        description: The end of the back-off.
                        format: date-time
                        type: string
                      fatal:
                        description: Why the run has failed for good.
                        required:
                        - reason
                        - message
                        type: object
                        properties:
                          reason:
                            description: The cause, as one CamelCase word.
                            type: string
                          message:
                            description: A sentence with the cause and what to do.
                            type: string
                  mailUndecided:
                    description: The work ended while the spec or the profile could not say whether a result mail is wanted.
                    type: boolean
              url:
                description: The base URL for an OpenAI client. On Kubernetes it is a Service's, and stays the same from job to job. On a login node it is the job's own.
                type: string
              address:
                description: The host and port of the job, while it answers.
                type: string
              models:
                description: The model names that it serves.
                items:
                  type: string
                type: array
            default:
              observedGeneration: -1
        x-kubernetes-validations:
        - message: 'metadata.name also names a Service: up to 63 lower-case letters, digits and -, a letter first'
          rule: self.metadata.name.matches('^[a-z][a-z0-9-]{0,62}$')
