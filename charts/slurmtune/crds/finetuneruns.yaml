# Generated from the models in slurmtune_api by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: finetuneruns.slurmtune.dev
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
spec:
  group: slurmtune.dev
  scope: Namespaced
  names:
    kind: FineTuneRun
    singular: finetunerun
    plural: finetuneruns
    categories:
    - slurmtune
    shortNames:
    - ftr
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
    - name: Progress
      type: string
      jsonPath: .status.display.progress
    - name: GPU-Hours
      type: string
      jsonPath: .status.display.gpuHours
    - name: Accuracy
      type: string
      jsonPath: .status.headline
    - name: Valid-Calls
      type: string
      jsonPath: .status.display.validCalls
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Job
      type: string
      jsonPath: .status.display.job
      priority: 1
    - name: ETA
      type: string
      jsonPath: .status.progress.eta
      priority: 1
    - name: Adapter
      type: string
      jsonPath: .status.adapterPath
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Fine-tunes a language model on a Slurm cluster, and scores it against the base model.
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
            description: The recipe, its evaluation and its placement. All of it can be edited.
            required:
            - model
            - datasets
            type: object
            x-kubernetes-validations:
            - message: 'model.fromScratch needs method full: an adapter cannot train random weights'
              rule: "!has(self.method) || self.method == 'full' || !has(self.model.fromScratch) || !self.model.fromScratch"
            - message: 'task predict has a trained model answer each row once: leave out share and model.fromScratch'
              rule: "!(has(self.task) && self.task == 'predict') || !(self.datasets.exists(d, has(d.share)) || (has(self.model.fromScratch) && self.model.fromScratch))"
            - message: 'data.validation is for tasks that train: list the rows in datasets'
              rule: "!(has(self.task) && self.task in ['evaluate', 'predict']) || !has(self.data) || !has(self.data.validation) || self.data.validation.size() == 0"
            - message: 'model.addTokens is for tasks that train: a result brings its own tokens'
              rule: "!(has(self.task) && self.task in ['evaluate', 'predict']) || !has(self.model.addTokens) || self.model.addTokens.size() == 0"
            - message: task rft needs rft.rewards, and no other task takes them
              rule: (has(self.task) && self.task == 'rft') == (has(self.rft) && has(self.rft.rewards) && self.rft.rewards.size() > 0)
            - message: distill.teacher is for task distill
              rule: "!has(self.distill) || !has(self.distill.teacher) || (has(self.task) && self.task == 'distill')"
            - message: each of rft.rewards needs a name of its own, which no grader, benchmark or built-in metric has
              rule: "!(has(self.rft) && has(self.rft.rewards)) || self.rft.rewards.all(a, self.rft.rewards.exists_one(w, w.name == a.name) && !((has(self.evaluation) ? a.name in ['loss', 'accuracy', 'validCalls', 'exactCalls', 'falseCalls', 'chatLoss', 'preferenceAccuracy', 'exactMatch', 'macroF1', 'validJson', 'jsonFields', 'teacher.kl'] || (has(self.evaluation.graders) && self.evaluation.graders.exists(g, g.name == a.name)) || (has(self.evaluation.benchmarks) && self.evaluation.benchmarks.exists(b, b.task == a.name)) : a.name in ['loss', 'accuracy', 'validCalls', 'exactCalls', 'falseCalls', 'chatLoss', 'preferenceAccuracy', 'exactMatch', 'macroF1', 'validJson', 'jsonFields', 'teacher.kl'])))"
            - message: rft.rewards and evaluation.graders can be at most 8 together
              rule: '!(has(self.rft) && has(self.rft.rewards) && has(self.evaluation) && has(self.evaluation.graders)) || self.rft.rewards.size() + self.evaluation.graders.size() <= 8'
            - message: a gate's metric must be a grader's or a reward's name, a benchmark's task, or one of loss, accuracy, validCalls, exactCalls, falseCalls, chatLoss, preferenceAccuracy, exactMatch, macroF1, validJson, jsonFields, teacher.kl
              rule: "!has(self.evaluation) || !has(self.evaluation.gate) || self.evaluation.gate.all(r, (has(self.evaluation) ? r.metric in ['loss', 'accuracy', 'validCalls', 'exactCalls', 'falseCalls', 'chatLoss', 'preferenceAccuracy', 'exactMatch', 'macroF1', 'validJson', 'jsonFields', 'teacher.kl'] || (has(self.evaluation.graders) && self.evaluation.graders.exists(g, g.name == r.metric)) || (has(self.evaluation.benchmarks) && self.evaluation.benchmarks.exists(b, b.task == r.metric)) : r.metric in ['loss', 'accuracy', 'validCalls', 'exactCalls', 'falseCalls', 'chatLoss', 'preferenceAccuracy', 'exactMatch', 'macroF1', 'validJson', 'jsonFields', 'teacher.kl']) || (has(self.rft) && has(self.rft.rewards) && self.rft.rewards.exists(w, w.name == r.metric)))"
            - message: evaluation.objective must be a grader's or a reward's name, a benchmark's task, or one of loss, accuracy, validCalls, exactCalls, falseCalls, chatLoss, preferenceAccuracy, exactMatch, macroF1, validJson, jsonFields, teacher.kl
              rule: "!has(self.evaluation) || !has(self.evaluation.objective) || (has(self.evaluation) ? self.evaluation.objective in ['loss', 'accuracy', 'validCalls', 'exactCalls', 'falseCalls', 'chatLoss', 'preferenceAccuracy', 'exactMatch', 'macroF1', 'validJson', 'jsonFields', 'teacher.kl'] || (has(self.evaluation.graders) && self.evaluation.graders.exists(g, g.name == self.evaluation.objective)) || (has(self.evaluation.benchmarks) && self.evaluation.benchmarks.exists(b, b.task == self.evaluation.objective)) : self.evaluation.objective in ['loss', 'accuracy', 'validCalls', 'exactCalls', 'falseCalls', 'chatLoss', 'preferenceAccuracy', 'exactMatch', 'macroF1', 'validJson', 'jsonFields', 'teacher.kl']) || (has(self.rft) && has(self.rft.rewards) && self.rft.rewards.exists(w, w.name == self.evaluation.objective))"
            - message: resources.strategy fsdp works with neither qlora nor adamw8bit
              rule: "!(has(self.resources) && has(self.resources.strategy) && self.resources.strategy == 'fsdp') || !((has(self.method) && self.method == 'qlora') || (has(self.training) && has(self.training.optimizer) && self.training.optimizer == 'adamw8bit'))"
            - message: 'task evaluate scores on datasets and pushes nothing: leave out output.hub, and give each of evaluation.datasets a name'
              rule: "!(has(self.task) && self.task == 'evaluate') || !((has(self.output) && has(self.output.hub)) || (has(self.evaluation) && has(self.evaluation.datasets) && self.evaluation.datasets.exists(d, !has(d.name))))"
            - message: "task predict scores nothing: leave out evaluation's datasets, graders, benchmarks and gate, or use task evaluate"
              rule: "!(has(self.task) && self.task == 'predict') || !(has(self.evaluation) && ((has(self.evaluation.datasets) && self.evaluation.datasets.size() > 0) || (has(self.evaluation.graders) && self.evaluation.graders.size() > 0) || (has(self.evaluation.benchmarks) && self.evaluation.benchmarks.size() > 0) || (has(self.evaluation.gate) && self.evaluation.gate.size() > 0)))"
            - message: 'task predict makes no weights and no curves: leave out output and tracking'
              rule: "!(has(self.task) && self.task == 'predict') || !((has(self.tracking) && self.tracking.size() > 0) || (has(self.output) && (has(self.output.hub) || (has(self.output.merge) && self.output.merge))))"
            - message: 'task predict has no training to finish: set suspend to stop it'
              rule: "!(has(self.task) && self.task == 'predict') || !has(self.finish) || !self.finish"
            properties:
              task:
                description: "sft: learn the answers. dpo: prefer the chosen answer of each pair. pretrain: learn all text, in packed blocks. rft: sample answers, and learn from their rewards. distill: learn a teacher's distribution. evaluate: train nothing, and score on all rows. predict: train nothing, and write an answer to each row. Default: sft."
                enum:
                - sft
                - dpo
                - pretrain
                - evaluate
                - predict
                - rft
                - distill
                type: string
              method:
                description: 'lora: a low-rank adapter on frozen weights. qlora: the same on 4-bit weights. full: all weights. Default: lora, or full for pretrain and from scratch.'
                enum:
                - lora
                - qlora
                - full
                type: string
              model:
                description: The model to start from.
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
              datasets:
                description: The data to train on. Rows of all sources are shuffled together.
                items:
                  required:
                  - source
                  type: object
                  x-kubernetes-validations:
                  - message: revision applies to a Hub id, not to a path or URL
                    rule: "!has(self.revision) || (has(self.source) && !self.source.startsWith('/') && !self.source.contains('://'))"
                  properties:
                    name:
                      description: 'In evaluation.datasets: also score these rows apart, as scores.datasets.NAME.'
                      maxLength: 40
                      type: string
                      x-kubernetes-validations:
                      - message: must start with a letter, and have only letters, digits, - and _
                        rule: self.matches(r'^([A-Za-z][\w-]*)$')
                    source:
                      description: A Hugging Face Hub id, an https or s3 URL, or the absolute path of a file, folder or glob on the cluster. Files are JSON, JSON Lines, CSV, Parquet or text.
                      maxLength: 2048
                      type: string
                      x-kubernetes-validations:
                      - message: 'must be a Hub id such as org/name, an https or s3 URL, or an absolute path on the cluster: slurmtune submit sends the files that relative paths name, and slurmtune push prints the path of one'
                        rule: self.matches(r'^(/[^\x00-\x1f]*|(https?|s3)://[^\x00-\x1f]+|\w[\w.-]*(/\w[\w.-]*)?)$')
                    config:
                      description: Which configuration of a Hub data set to read.
                      maxLength: 255
                      minLength: 1
                      type: string
                    split:
                      description: 'The split, with an optional slice of rows: train[:200], train[-10%:]. A file is the split train. Default: train.'
                      maxLength: 128
                      type: string
                      x-kubernetes-validations:
                      - message: must be a split such as train, train[:200] or train[10%:]
                        rule: self.matches(r'^([^\x00-,/:-@\[-^`{-\xa0]+(\[(-?[0-9]+%?)?:(-?[0-9]+%?)?\])?)$')
                    revision:
                      description: 'A branch, tag or commit on the Hub. Default: main.'
                      maxLength: 255
                      minLength: 1
                      type: string
                    format:
                      description: 'The format of the rows. Default: detected from their columns.'
                      enum:
                      - messages
                      - xlam
                      - sharegpt
                      - alpaca
                      - completion
                      - preference
                      - text
                      type: string
                    columns:
                      additionalProperties:
                        maxLength: 255
                        minLength: 1
                        type: string
                      description: 'For each column that the format needs, its name in this source, such as {prompt: Q, completion: A}.'
                      maxProperties: 32
                      type: object
                    template:
                      description: Makes a conversation of each row of a table. {subject} stands for that column. Other braces stay as they are.
                      type: object
                      properties:
                        system:
                          description: The system prompt.
                          maxLength: 16384
                          type: string
                        prompt:
                          description: "The user's message. Default: the row's own prompt."
                          maxLength: 16384
                          minLength: 1
                          type: string
                        completion:
                          description: "The answer to learn. Default: the row's own answer."
                          maxLength: 16384
                          minLength: 1
                          type: string
                    ignore:
                      description: Fields of a row, a message or a content part that are knowingly left out, so that nothing is said of them.
                      items:
                        maxLength: 255
                        minLength: 1
                        type: string
                      maxItems: 64
                      type: array
                    share:
                      description: "This source's share of the training rows, reached by repeating or leaving out some. Default: by its size."
                      exclusiveMinimum: true
                      maximum: 1
                      minimum: 0
                      type: number
                maxItems: 32
                minItems: 1
                type: array
                x-kubernetes-validations:
                - message: shares must add up to at most 1, and leave room for the sources that have none
                  rule: 'self.map(d, has(d.share) ? double(d.share) : 0.0).sum() < (self.all(d, has(d.share)) ? 1.001 : 0.999)'
                - message: name belongs in evaluation.datasets. A Hub data set's configuration is config
                  rule: self.all(d, !has(d.name))
              data:
                description: How rows become tokens, and which are held out.
                type: object
                x-kubernetes-validations:
                - message: 'set validation or holdoutRows, not both: with a validation file, all rows of datasets are trained on'
                  rule: '!has(self.validation) || self.validation.size() == 0 || !has(self.holdoutRows)'
                - message: 'validation uses each row once, as one set: leave out share and name'
                  rule: '!has(self.validation) || self.validation.all(d, !has(d.share) && !has(d.name))'
                properties:
                  maxLength:
                    description: 'The most tokens in a row. A longer row is skipped and counted, never cut. For pretrain, the block length. Default: 4096.'
                    maximum: 16777216
                    minimum: 8
                    type: integer
                  maxSkipped:
                    description: 'The share of rows that may be skipped before the run fails in prepare. Default: 0.05.'
                    maximum: 1
                    minimum: 0
                    type: number
                  holdoutRows:
                    description: 'Rows held out for validation: a number, or a share such as 5%. Equal prompts stay on one side. Default: 2%, from 20 to 1,000 rows, and at most a fifth.'
                    maxLength: 8
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a number of rows, or a share such as 5%
                      rule: "type(self) == int ? self >= 0 : self.matches(r'^([0-9]{1,2}(\\.[0-9]+)?%)$')"
                  validation:
                    description: Sources to validate on, in place of held-out rows. They are also scored, unless evaluation.datasets is set.
                    items:
                      required:
                      - source
                      type: object
                      x-kubernetes-validations:
                      - message: revision applies to a Hub id, not to a path or URL
                        rule: "!has(self.revision) || (has(self.source) && !self.source.startsWith('/') && !self.source.contains('://'))"
                      properties:
                        name:
                          description: 'In evaluation.datasets: also score these rows apart, as scores.datasets.NAME.'
                          maxLength: 40
                          type: string
                          x-kubernetes-validations:
                          - message: must start with a letter, and have only letters, digits, - and _
                            rule: self.matches(r'^([A-Za-z][\w-]*)$')
                        source:
                          description: A Hugging Face Hub id, an https or s3 URL, or the absolute path of a file, folder or glob on the cluster. Files are JSON, JSON Lines, CSV, Parquet or text.
                          maxLength: 2048
                          type: string
                          x-kubernetes-validations:
                          - message: 'must be a Hub id such as org/name, an https or s3 URL, or an absolute path on the cluster: slurmtune submit sends the files that relative paths name, and slurmtune push prints the path of one'
                            rule: self.matches(r'^(/[^\x00-\x1f]*|(https?|s3)://[^\x00-\x1f]+|\w[\w.-]*(/\w[\w.-]*)?)$')
                        config:
                          description: Which configuration of a Hub data set to read.
                          maxLength: 255
                          minLength: 1
                          type: string
                        split:
                          description: 'The split, with an optional slice of rows: train[:200], train[-10%:]. A file is the split train. Default: train.'
                          maxLength: 128
                          type: string
                          x-kubernetes-validations:
                          - message: must be a split such as train, train[:200] or train[10%:]
                            rule: self.matches(r'^([^\x00-,/:-@\[-^`{-\xa0]+(\[(-?[0-9]+%?)?:(-?[0-9]+%?)?\])?)$')
                        revision:
                          description: 'A branch, tag or commit on the Hub. Default: main.'
                          maxLength: 255
                          minLength: 1
                          type: string
                        format:
                          description: 'The format of the rows. Default: detected from their columns.'
                          enum:
                          - messages
                          - xlam
                          - sharegpt
                          - alpaca
                          - completion
                          - preference
                          - text
                          type: string
                        columns:
                          additionalProperties:
                            maxLength: 255
                            minLength: 1
                            type: string
                          description: 'For each column that the format needs, its name in this source, such as {prompt: Q, completion: A}.'
                          maxProperties: 32
                          type: object
                        template:
                          description: Makes a conversation of each row of a table. {subject} stands for that column. Other braces stay as they are.
                          type: object
                          properties:
                            system:
                              description: The system prompt.
                              maxLength: 16384
                              type: string
                            prompt:
                              description: "The user's message. Default: the row's own prompt."
                              maxLength: 16384
                              minLength: 1
                              type: string
                            completion:
                              description: "The answer to learn. Default: the row's own answer."
                              maxLength: 16384
                              minLength: 1
                              type: string
                        ignore:
                          description: Fields of a row, a message or a content part that are knowingly left out, so that nothing is said of them.
                          items:
                            maxLength: 255
                            minLength: 1
                            type: string
                          maxItems: 64
                          type: array
                        share:
                          description: "This source's share of the training rows, reached by repeating or leaving out some. Default: by its size."
                          exclusiveMinimum: true
                          maximum: 1
                          minimum: 0
                          type: number
                    maxItems: 32
                    type: array
                  toolFormat:
                    description: "How calls are written. native: the model's own syntax, or Hermes tags if it has none. json: a bare list. Default: native."
                    enum:
                    - native
                    - json
                    type: string
                  reasoning:
                    description: "How an answer's thinking is trained. template: as the model writes it, with a warning if it has no way to. inline: in <think> tags before the answer. drop: not at all. Default: template."
                    enum:
                    - template
                    - inline
                    - drop
                    type: string
              lora:
                description: LoRA's settings for a new adapter.
                type: object
                properties:
                  rank:
                    description: "LoRA's rank, r. Default: 16."
                    maximum: 4096
                    minimum: 1
                    type: integer
                  alpha:
                    description: 'Updates are scaled by alpha / rank. Default: 32.0.'
                    exclusiveMinimum: true
                    minimum: 0
                    type: number
                  dropout:
                    description: "Dropout on the adapter's input. Default: 0.0."
                    exclusiveMaximum: true
                    maximum: 1
                    minimum: 0
                    type: number
                  targets:
                    description: "LoRA's target modules, such as q_proj. Default: all linear layers of the language model but the LM head."
                    items:
                      maxLength: 128
                      minLength: 1
                      type: string
                    maxItems: 64
                    type: array
                  experts:
                    description: "Whether a mixture's routed experts and their router get an adapter too. Default: true."
                    type: boolean
                  overrides:
                    description: Any other field of PEFT's LoraConfig, such as use_rslora.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
              dpo:
                description: Settings of the task dpo.
                type: object
                properties:
                  beta:
                    description: 'The strength of the KL penalty. Higher keeps the model closer to its reference. Default: 0.1.'
                    exclusiveMinimum: true
                    minimum: 0
                    type: number
              rft:
                description: Settings of the task rft.
                type: object
                properties:
                  rewards:
                    description: Graders that mark each sampled answer. They are scored too, like evaluation.graders, and come before those.
                    items:
                      required:
                      - name
                      - type
                      type: object
                      x-kubernetes-validations:
                      - message: ignoreCase is only for type exact or contains or regex
                        rule: "!has(self.ignoreCase) || self.type in ['exact', 'contains', 'regex']"
                      - message: pattern is only for type regex
                        rule: "!has(self.pattern) || self.type in ['regex']"
                      - message: tolerance is only for type number
                        rule: "!has(self.tolerance) || self.type in ['number']"
                      - message: schema is only for type json
                        rule: "!has(self.schema) || self.type in ['json']"
                      - message: url is only for type judge
                        rule: "!has(self.url) || self.type in ['judge']"
                      - message: model is only for type judge
                        rule: "!has(self.model) || self.type in ['judge']"
                      - message: prompt is only for type judge
                        rule: "!has(self.prompt) || self.type in ['judge']"
                      - message: keyVariable is only for type judge
                        rule: "!has(self.keyVariable) || self.type in ['judge']"
                      - message: source is only for type python
                        rule: "!has(self.source) || self.type in ['python']"
                      - message: timeout is only for type python or judge
                        rule: "!has(self.timeout) || self.type in ['python', 'judge']"
                      - message: type regex needs pattern
                        rule: self.type != 'regex' || has(self.pattern)
                      - message: type judge needs url
                        rule: self.type != 'judge' || has(self.url)
                      - message: type judge needs model
                        rule: self.type != 'judge' || has(self.model)
                      - message: type python needs source
                        rule: self.type != 'python' || has(self.source)
                      properties:
                        name:
                          description: The name of its metric, for the gate and for a sweep's objective.
                          maxLength: 40
                          type: string
                          x-kubernetes-validations:
                          - message: must start with a letter, and have only letters, digits, - and _
                            rule: self.matches(r'^([A-Za-z][\w-]*)$')
                        type:
                          description: "exact, contains: the answer equals, or holds, the reference. regex: it matches pattern. number: its last number is the reference's. json: the share of the reference's fields that it has right, or whether it fits schema. calls: its tool calls equal the reference. judge: another model marks it. python: your own function marks it."
                          enum:
                          - exact
                          - contains
                          - regex
                          - number
                          - json
                          - calls
                          - judge
                          - python
                          type: string
                        extract:
                          description: A Python regular expression. Its last match, or that match's first group, stands for the answer and for the reference. An answer with no match gets 0.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        reference:
                          description: A column to use in place of the row's answer.
                          maxLength: 255
                          minLength: 1
                          type: string
                        ignoreCase:
                          description: 'For exact, contains and regex: upper and lower case are the same. Default: false.'
                          type: boolean
                        pattern:
                          description: 'For regex: a Python regular expression, which may match anywhere in the answer.'
                          maxLength: 1024
                          minLength: 1
                          type: string
                        tolerance:
                          description: 'For number: by how much the two numbers may differ. Default: 0.'
                          minimum: 0
                          type: number
                        schema:
                          description: 'For json: a JSON Schema that the answer must fit. A $ref must point inside it.'
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        url:
                          description: 'For judge: an OpenAI-compatible server, such as https://api.openai.com/v1.'
                          maxLength: 512
                          type: string
                          x-kubernetes-validations:
                          - message: must be an http or https URL with no password or query, such as https://api.openai.com/v1
                            rule: self.matches(r'^(https?://[^\x00-\x20/@?#]+(/[^\x00-\x20?#]*)?)$')
                        model:
                          description: 'For judge: what that server calls the model.'
                          maxLength: 255
                          minLength: 1
                          type: string
                        prompt:
                          description: 'For judge: what makes an answer good. Default: that it is correct, and agrees with the reference.'
                          maxLength: 8192
                          minLength: 1
                          type: string
                        keyVariable:
                          description: "For judge: the variable of env that holds the server's key. Default: OPENAI_API_KEY."
                          maxLength: 128
                          type: string
                          x-kubernetes-validations:
                          - message: must be the name of a variable
                            rule: self.matches(r'^([A-Za-z_]\w*)$')
                        source:
                          description: 'For python: code that defines grade(sample, item), or the absolute path of a file that does.'
                          maxLength: 32768
                          minLength: 1
                          type: string
                          x-kubernetes-validations:
                          - message: 'must be Python code, or an absolute path on the cluster: slurmtune submit sends the files that relative paths name, and slurmtune push prints the path of one'
                            rule: "!self.endsWith('.py') || self.startsWith('/') || self.contains('\\n')"
                        timeout:
                          description: 'For python and judge: the time limit for one answer. Default: 30s for python, 2m for judge.'
                          maxLength: 24
                          type: string
                          x-kubernetes-validations:
                          - message: must be a duration such as 90s, 15m or 1h30m
                            rule: self.matches(r'^([1-9][0-9]{0,4}[dhms]([0-9]{1,4}[hms]){0,3})$')
                        weight:
                          description: "An answer's reward is the mean of its marks, with these weights. Default: 1.0."
                          exclusiveMinimum: true
                          maximum: 1000
                          minimum: 0
                          type: number
                    maxItems: 8
                    type: array
                  samples:
                    description: 'Answers sampled for each prompt. The model learns from how their rewards differ. Default: 8.'
                    maximum: 256
                    minimum: 2
                    type: integer
                  temperature:
                    description: 'The sampling temperature, from 0.1. Higher gives answers that differ more. Default: 1.0.'
                    maximum: 4
                    type: number
                    x-kubernetes-validations:
                    - message: must be at least 0.1, since answers that are all the same teach nothing
                      rule: double(self) >= 0.1
                  maxNewTokens:
                    description: 'The longest sampled answer. Default: 256.'
                    maximum: 65536
                    minimum: 1
                    type: integer
              distill:
                description: Settings of the task distill.
                type: object
                properties:
                  teacher:
                    description: "The model to learn from, with the student's vocabulary. Default: model.source with no adapter."
                    type: object
                    x-kubernetes-validations:
                    - message: revision applies to a Hub id, not to a path or URL
                      rule: "!has(self.revision) || (has(self.source) && !self.source.startsWith('/') && !self.source.contains('://'))"
                    - message: set either source or fromRun
                      rule: has(self.source) != has(self.fromRun)
                    - message: 'adapter goes with source: fromRun brings its own'
                      rule: '!has(self.adapter) || has(self.source)'
                    properties:
                      source:
                        description: A Hugging Face Hub id, or the absolute path of a model's folder on the cluster.
                        maxLength: 1024
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be a Hub id such as org/name, or an absolute path on the cluster: slurmtune submit sends the files that relative paths name, and slurmtune push prints the path of one'
                          rule: self.matches(r'^(/[^\x00-\x1f]*|\w[\w.-]*(/\w[\w.-]*)?)$')
                      revision:
                        description: 'A branch, tag or commit on the Hub. Default: main.'
                        maxLength: 255
                        minLength: 1
                        type: string
                      adapter:
                        description: A LoRA adapter of that model, as a Hub id or a path.
                        maxLength: 1024
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be a Hub id such as org/name, or an absolute path on the cluster: slurmtune submit sends the files that relative paths name, and slurmtune push prints the path of one'
                          rule: self.matches(r'^(/[^\x00-\x1f]*|\w[\w.-]*(/\w[\w.-]*)?)$')
                      fromRun:
                        description: A run in this namespace whose result is the teacher. This one waits for it to succeed.
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be a Kubernetes name: lower-case letters, digits, - and .'
                          rule: self.matches(r'^([a-z0-9]([a-z0-9.-]*[a-z0-9])?)$')
                  onPolicy:
                    description: "true: the student answers each prompt, and the loss is the reverse KL on those answers. false: the loss is the forward KL on the rows' own answers. Default: true."
                    type: boolean
                  maxNewTokens:
                    description: "With onPolicy, the student's longest answer. Default: 256."
                    maximum: 65536
                    minimum: 1
                    type: integer
              training:
                description: The length of training, and the optimiser's settings.
                type: object
                x-kubernetes-validations:
                - message: set epochs or maxSteps, not both
                  rule: '!(has(self.epochs) && has(self.maxSteps))'
                - message: set warmup or warmupSteps, not both
                  rule: '!has(self.warmupSteps) || !has(self.warmup) || double(self.warmup) == 0.03'
                properties:
                  epochs:
                    description: 'Passes over the training rows. Default: 1.'
                    exclusiveMinimum: true
                    maximum: 10000
                    minimum: 0
                    type: number
                  maxSteps:
                    description: The number of optimiser steps, in place of epochs.
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                  batchSize:
                    description: 'The global batch size: rows per optimiser step, which for rft are prompts. The result does not depend on how many GPUs share them. Default: 32.'
                    maximum: 1000000
                    minimum: 1
                    type: integer
                  learningRate:
                    description: 'The peak learning rate. Default: 2e-4 for an adapter and 2e-5 for full tuning, a twentieth of that for dpo, a tenth for rft, and 3e-4 from scratch.'
                    exclusiveMinimum: true
                    minimum: 0
                    type: number
                  schedule:
                    description: 'How the learning rate falls after the warm-up. Default: cosine.'
                    enum:
                    - cosine
                    - linear
                    - constant
                    type: string
                  warmup:
                    description: 'The share of the steps over which the learning rate rises. Default: 0.03.'
                    exclusiveMaximum: true
                    maximum: 1
                    minimum: 0
                    type: number
                    x-kubernetes-validations:
                    - message: must be a share of the steps, such as 0.1. For a number of steps, use warmupSteps
                      rule: double(self) < 1.0
                  warmupSteps:
                    description: The number of those steps, in place of warmup.
                    maximum: 1000000000
                    minimum: 0
                    type: integer
                  weightDecay:
                    description: "AdamW's weight decay. Default: 0.0."
                    minimum: 0
                    type: number
                  optimizer:
                    description: 'adamw8bit keeps its moments in a quarter of the memory. Default: adamw.'
                    enum:
                    - adamw
                    - adamw8bit
                    type: string
                  adam:
                    description: AdamW's other settings.
                    type: object
                    properties:
                      beta1:
                        description: 'The decay of the mean of the gradients. Default: 0.9.'
                        exclusiveMaximum: true
                        maximum: 1
                        minimum: 0
                        type: number
                      beta2:
                        description: 'The decay of the mean of their squares. Default: 0.999.'
                        exclusiveMaximum: true
                        maximum: 1
                        minimum: 0
                        type: number
                      epsilon:
                        description: 'What is added to the denominator. Default: 1e-08.'
                        exclusiveMinimum: true
                        minimum: 0
                        type: number
                  maxGradNorm:
                    description: 'Gradients are clipped to this norm; 0 turns clipping off. Default: 1.0.'
                    minimum: 0
                    type: number
                  seed:
                    description: 'Seeds the initial weights, the shuffling and dropout. Default: 42.'
                    exclusiveMaximum: true
                    maximum: 2147483648
                    minimum: 0
                    type: integer
                  validateEvery:
                    description: 'How often the held-out loss is measured: a number of steps, or epoch. It is also measured at the end. Default: about ten times.'
                    maxLength: 8
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a number of steps, or epoch
                      rule: "type(self) == int ? self >= 1 : self.matches(r'^(epoch)$')"
                  select:
                    description: 'Which step is the result. best: the one with the lowest held-out loss, or for rft the highest reward. status.selectedStep names it. Default: last.'
                    enum:
                    - last
                    - best
                    type: string
                  patience:
                    description: 'Early stopping: end after this many validations in a row with no new best step. Use it with select: best.'
                    maximum: 1000000
                    minimum: 1
                    type: integer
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
              resources:
                description: What training asks Slurm for.
                type: object
                x-kubernetes-validations:
                - message: 'nodes cannot exceed gpus: each node needs at least one'
                  rule: '!has(self.nodes) || self.nodes == 1 || (has(self.gpus) && self.nodes <= self.gpus)'
                - message: expertParallel must divide gpus
                  rule: '!has(self.expertParallel) || self.expertParallel <= 1 || (has(self.gpus) && self.gpus > 0 && self.gpus % self.expertParallel == 0)'
                - message: 'expertParallel shards the model: leave out strategy ddp'
                  rule: "!has(self.expertParallel) || self.expertParallel <= 1 || !has(self.strategy) || self.strategy != 'ddp'"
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
                    description: 'GPUs in all; 0 trains on CPUs. Default: 1.'
                    maximum: 65536
                    minimum: 0
                    type: integer
                  nodes:
                    description: 'How many nodes share the GPUs. Default: the fewest that hold them.'
                    maximum: 65536
                    minimum: 1
                    type: integer
                  strategy:
                    description: 'ddp: each GPU holds the whole model. fsdp: each holds a part. auto: the fastest that fits. Default: auto.'
                    enum:
                    - auto
                    - ddp
                    - fsdp
                    type: string
                  expertParallel:
                    description: "Over how many GPUs a mixture's experts are spread. It must divide gpus and the number of experts, and 1 turns expert parallelism off. Default: the plan chooses."
                    maximum: 65536
                    minimum: 1
                    type: integer
              checkpoint:
                description: How often training saves.
                type: object
                properties:
                  every:
                    description: 'A duration, or a number of steps. A job that is told to stop also saves. Default: 15m.'
                    maxLength: 24
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a number of steps, or a duration such as 15m
                      rule: "type(self) == int ? self >= 1 : self.matches(r'^([1-9][0-9]{0,4}[dhms]([0-9]{1,4}[hms]){0,3})$')"
                  keep:
                    description: 'How many checkpoints to keep. They are removed once the result is safe, but for those that a longer run could go on from. Default: 2.'
                    maximum: 1000
                    minimum: 1
                    type: integer
                  snapshots:
                    description: 'A number of steps, or epoch: that often, also keep a result that PEFT or Transformers can load, in snapshots/step-N beside the adapter.'
                    maxLength: 8
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a number of steps, or epoch
                      rule: "type(self) == int ? self >= 1 : self.matches(r'^(epoch)$')"
              tracking:
                description: Where to send losses and scores. All attempts make one run there. Addresses and keys come from env.
                items:
                  enum:
                  - tensorboard
                  - wandb
                  - mlflow
                  type: string
                maxItems: 3
                type: array
              evaluation:
                description: How the base and the tuned model are scored. An edit here scores again without training again.
                type: object
                x-kubernetes-validations:
                - message: at most 4 datasets can have a name, and no two the same
                  rule: '!has(self.datasets) || (self.datasets.filter(d, has(d.name)).size() <= 4 && self.datasets.all(a, !has(a.name) || self.datasets.exists_one(b, has(b.name) && b.name == a.name)))'
                - message: each grader and benchmark needs a name of its own, which no built-in metric has
                  rule: (!has(self.graders) || self.graders.all(a, !(a.name in ['loss', 'accuracy', 'validCalls', 'exactCalls', 'falseCalls', 'chatLoss', 'preferenceAccuracy', 'exactMatch', 'macroF1', 'validJson', 'jsonFields']) && self.graders.exists_one(b, b.name == a.name))) && (!has(self.benchmarks) || self.benchmarks.all(a, !(a.task in ['loss', 'accuracy', 'validCalls', 'exactCalls', 'falseCalls', 'chatLoss', 'preferenceAccuracy', 'exactMatch', 'macroF1', 'validJson', 'jsonFields']) && self.benchmarks.exists_one(b, b.task == a.task) && !(has(self.graders) && self.graders.exists(g, g.name == a.task))))
                - message: a gate's dataset must be the name of one of evaluation.datasets
                  rule: '!has(self.gate) || self.gate.all(r, !has(r.dataset) || (has(self.datasets) && self.datasets.exists(d, has(d.name) && d.name == r.dataset)))'
                properties:
                  datasets:
                    description: 'What to score on. Those with a name, up to 4, are also scored apart. Default: the held-out rows.'
                    items:
                      required:
                      - source
                      type: object
                      x-kubernetes-validations:
                      - message: revision applies to a Hub id, not to a path or URL
                        rule: "!has(self.revision) || (has(self.source) && !self.source.startsWith('/') && !self.source.contains('://'))"
                      properties:
                        name:
                          description: 'In evaluation.datasets: also score these rows apart, as scores.datasets.NAME.'
                          maxLength: 40
                          type: string
                          x-kubernetes-validations:
                          - message: must start with a letter, and have only letters, digits, - and _
                            rule: self.matches(r'^([A-Za-z][\w-]*)$')
                        source:
                          description: A Hugging Face Hub id, an https or s3 URL, or the absolute path of a file, folder or glob on the cluster. Files are JSON, JSON Lines, CSV, Parquet or text.
                          maxLength: 2048
                          type: string
                          x-kubernetes-validations:
                          - message: 'must be a Hub id such as org/name, an https or s3 URL, or an absolute path on the cluster: slurmtune submit sends the files that relative paths name, and slurmtune push prints the path of one'
                            rule: self.matches(r'^(/[^\x00-\x1f]*|(https?|s3)://[^\x00-\x1f]+|\w[\w.-]*(/\w[\w.-]*)?)$')
                        config:
                          description: Which configuration of a Hub data set to read.
                          maxLength: 255
                          minLength: 1
                          type: string
                        split:
                          description: 'The split, with an optional slice of rows: train[:200], train[-10%:]. A file is the split train. Default: train.'
                          maxLength: 128
                          type: string
                          x-kubernetes-validations:
                          - message: must be a split such as train, train[:200] or train[10%:]
                            rule: self.matches(r'^([^\x00-,/:-@\[-^`{-\xa0]+(\[(-?[0-9]+%?)?:(-?[0-9]+%?)?\])?)$')
                        revision:
                          description: 'A branch, tag or commit on the Hub. Default: main.'
                          maxLength: 255
                          minLength: 1
                          type: string
                        format:
                          description: 'The format of the rows. Default: detected from their columns.'
                          enum:
                          - messages
                          - xlam
                          - sharegpt
                          - alpaca
                          - completion
                          - preference
                          - text
                          type: string
                        columns:
                          additionalProperties:
                            maxLength: 255
                            minLength: 1
                            type: string
                          description: 'For each column that the format needs, its name in this source, such as {prompt: Q, completion: A}.'
                          maxProperties: 32
                          type: object
                        template:
                          description: Makes a conversation of each row of a table. {subject} stands for that column. Other braces stay as they are.
                          type: object
                          properties:
                            system:
                              description: The system prompt.
                              maxLength: 16384
                              type: string
                            prompt:
                              description: "The user's message. Default: the row's own prompt."
                              maxLength: 16384
                              minLength: 1
                              type: string
                            completion:
                              description: "The answer to learn. Default: the row's own answer."
                              maxLength: 16384
                              minLength: 1
                              type: string
                        ignore:
                          description: Fields of a row, a message or a content part that are knowingly left out, so that nothing is said of them.
                          items:
                            maxLength: 255
                            minLength: 1
                            type: string
                          maxItems: 64
                          type: array
                        share:
                          description: "This source's share of the training rows, reached by repeating or leaving out some. Default: by its size."
                          exclusiveMinimum: true
                          maximum: 1
                          minimum: 0
                          type: number
                    maxItems: 32
                    type: array
                  prompts:
                    description: 'How many rows get a generated answer from the base and from the tuned model, and as many of each named set. Default: 200.'
                    maximum: 1000000
                    minimum: 0
                    type: integer
                  maxNewTokens:
                    description: 'The longest generated answer. Default: the longest reference, and a quarter more, but no less than the answers that training samples.'
                    maximum: 1048576
                    minimum: 1
                    type: integer
                  graders:
                    description: Ways to mark the generated answers. The first gives the headline, unless there are rft.rewards. An edit here needs no GPU.
                    items:
                      required:
                      - name
                      - type
                      type: object
                      x-kubernetes-validations:
                      - message: ignoreCase is only for type exact or contains or regex
                        rule: "!has(self.ignoreCase) || self.type in ['exact', 'contains', 'regex']"
                      - message: pattern is only for type regex
                        rule: "!has(self.pattern) || self.type in ['regex']"
                      - message: tolerance is only for type number
                        rule: "!has(self.tolerance) || self.type in ['number']"
                      - message: schema is only for type json
                        rule: "!has(self.schema) || self.type in ['json']"
                      - message: url is only for type judge
                        rule: "!has(self.url) || self.type in ['judge']"
                      - message: model is only for type judge
                        rule: "!has(self.model) || self.type in ['judge']"
                      - message: prompt is only for type judge
                        rule: "!has(self.prompt) || self.type in ['judge']"
                      - message: keyVariable is only for type judge
                        rule: "!has(self.keyVariable) || self.type in ['judge']"
                      - message: source is only for type python
                        rule: "!has(self.source) || self.type in ['python']"
                      - message: timeout is only for type python or judge
                        rule: "!has(self.timeout) || self.type in ['python', 'judge']"
                      - message: type regex needs pattern
                        rule: self.type != 'regex' || has(self.pattern)
                      - message: type judge needs url
                        rule: self.type != 'judge' || has(self.url)
                      - message: type judge needs model
                        rule: self.type != 'judge' || has(self.model)
                      - message: type python needs source
                        rule: self.type != 'python' || has(self.source)
                      properties:
                        name:
                          description: The name of its metric, for the gate and for a sweep's objective.
                          maxLength: 40
                          type: string
                          x-kubernetes-validations:
                          - message: must start with a letter, and have only letters, digits, - and _
                            rule: self.matches(r'^([A-Za-z][\w-]*)$')
                        type:
                          description: "exact, contains: the answer equals, or holds, the reference. regex: it matches pattern. number: its last number is the reference's. json: the share of the reference's fields that it has right, or whether it fits schema. calls: its tool calls equal the reference. judge: another model marks it. python: your own function marks it."
                          enum:
                          - exact
                          - contains
                          - regex
                          - number
                          - json
                          - calls
                          - judge
                          - python
                          type: string
                        extract:
                          description: A Python regular expression. Its last match, or that match's first group, stands for the answer and for the reference. An answer with no match gets 0.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        reference:
                          description: A column to use in place of the row's answer.
                          maxLength: 255
                          minLength: 1
                          type: string
                        ignoreCase:
                          description: 'For exact, contains and regex: upper and lower case are the same. Default: false.'
                          type: boolean
                        pattern:
                          description: 'For regex: a Python regular expression, which may match anywhere in the answer.'
                          maxLength: 1024
                          minLength: 1
                          type: string
                        tolerance:
                          description: 'For number: by how much the two numbers may differ. Default: 0.'
                          minimum: 0
                          type: number
                        schema:
                          description: 'For json: a JSON Schema that the answer must fit. A $ref must point inside it.'
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        url:
                          description: 'For judge: an OpenAI-compatible server, such as https://api.openai.com/v1.'
                          maxLength: 512
                          type: string
                          x-kubernetes-validations:
                          - message: must be an http or https URL with no password or query, such as https://api.openai.com/v1
                            rule: self.matches(r'^(https?://[^\x00-\x20/@?#]+(/[^\x00-\x20?#]*)?)$')
                        model:
                          description: 'For judge: what that server calls the model.'
                          maxLength: 255
                          minLength: 1
                          type: string
                        prompt:
                          description: 'For judge: what makes an answer good. Default: that it is correct, and agrees with the reference.'
                          maxLength: 8192
                          minLength: 1
                          type: string
                        keyVariable:
                          description: "For judge: the variable of env that holds the server's key. Default: OPENAI_API_KEY."
                          maxLength: 128
                          type: string
                          x-kubernetes-validations:
                          - message: must be the name of a variable
                            rule: self.matches(r'^([A-Za-z_]\w*)$')
                        source:
                          description: 'For python: code that defines grade(sample, item), or the absolute path of a file that does.'
                          maxLength: 32768
                          minLength: 1
                          type: string
                          x-kubernetes-validations:
                          - message: 'must be Python code, or an absolute path on the cluster: slurmtune submit sends the files that relative paths name, and slurmtune push prints the path of one'
                            rule: "!self.endsWith('.py') || self.startsWith('/') || self.contains('\\n')"
                        timeout:
                          description: 'For python and judge: the time limit for one answer. Default: 30s for python, 2m for judge.'
                          maxLength: 24
                          type: string
                          x-kubernetes-validations:
                          - message: must be a duration such as 90s, 15m or 1h30m
                            rule: self.matches(r'^([1-9][0-9]{0,4}[dhms]([0-9]{1,4}[hms]){0,3})$')
                    maxItems: 8
                    type: array
                  benchmarks:
                    description: Tasks of lm-evaluation-harness, for the base and the tuned model.
                    items:
                      required:
                      - task
                      type: object
                      properties:
                        task:
                          description: A task, group or tag of lm-evaluation-harness, such as mmlu. It is also the name of its metric.
                          maxLength: 40
                          type: string
                          x-kubernetes-validations:
                          - message: must start with a letter, and have only letters, digits, - and _
                            rule: self.matches(r'^([A-Za-z][\w-]*)$')
                        limit:
                          description: 'How many questions to ask, from the first on. In a group, of each task. Default: all.'
                          maximum: 1000000
                          minimum: 1
                          type: integer
                        source:
                          description: 'For a task of your own: its YAML file, or a folder of them. Relative paths in a task start from that folder.'
                          maxLength: 512
                          type: string
                          x-kubernetes-validations:
                          - message: 'must be an absolute path with no colon, backslash or control character: slurmtune submit sends the files that relative paths name, and slurmtune push prints the path of one'
                            rule: self.matches(r'^(/[^\x00-\x1f\\:]*)$')
                        numFewshot:
                          description: 'How many solved examples come before each question. Default: as the task says, or none.'
                          maximum: 1000
                          minimum: 0
                          type: integer
                        metric:
                          description: "Which of the task's metrics to take, such as acc_norm, or with a filter exact_match,flexible-extract. Default: its first that is a share from 0 to 1."
                          maxLength: 128
                          minLength: 1
                          type: string
                        applyChatTemplate:
                          description: 'Ask through the chat template, with the examples as earlier turns. By default, questions are plain text. Default: false.'
                          type: boolean
                    maxItems: 4
                    type: array
                  gate:
                    description: Rules that the scores must meet. A run that breaks one fails, keeps its files, and pushes nothing.
                    items:
                      required:
                      - metric
                      type: object
                      x-kubernetes-validations:
                      - message: 'set min, max or worseByAtMost, or better: true'
                        rule: has(self.min) || has(self.max) || has(self.worseByAtMost) || (has(self.better) && self.better)
                      - message: min cannot exceed max
                        rule: '!has(self.min) || !has(self.max) || self.min <= self.max'
                      - message: 'min of a share must be from 0 to 1: write 0.8 for 80%'
                        rule: self.metric in ['loss', 'chatLoss'] || !has(self.min) || double(self.min) <= 1.0
                      properties:
                        metric:
                          description: "The metric to judge: a field of status.scores.tuned such as exactMatch, a grader's or a reward's name, or a benchmark's task."
                          maxLength: 64
                          type: string
                        dataset:
                          description: 'The named data set to judge it on. Default: all the scored rows.'
                          maxLength: 40
                          type: string
                          x-kubernetes-validations:
                          - message: must start with a letter, and have only letters, digits, - and _
                            rule: self.matches(r'^([A-Za-z][\w-]*)$')
                        min:
                          description: The tuned model must reach this. Shares are from 0 to 1.
                          minimum: 0
                          type: number
                        max:
                          description: The tuned model must not exceed this.
                          minimum: 0
                          type: number
                        worseByAtMost:
                          description: How much worse than the base model it may be, in the metric's own unit. Below 0, it must be that much better.
                          type: number
                        better:
                          description: 'The paired verdict must be better: a gain that chance is unlikely to give. Default: false.'
                          type: boolean
                    maxItems: 16
                    type: array
                  objective:
                    description: A metric that status must have, besides those of the gate. A sweep sets it where the gate is full.
                    maxLength: 64
                    type: string
              output:
                description: What else is made of the result. An edit here trains nothing again.
                type: object
                properties:
                  merge:
                    description: 'Also write the adapter merged into 16-bit weights, at status.modelPath. Default: false.'
                    type: boolean
                  hub:
                    description: 'Push the result to the Hugging Face Hub once the gate has passed: the whole model if there is one, or else the adapter.'
                    required:
                    - repo
                    type: object
                    properties:
                      repo:
                        description: The model repository. It is created if it does not exist. HF_TOKEN in env must have write access.
                        maxLength: 193
                        type: string
                        x-kubernetes-validations:
                        - message: must be a Hub id such as org/name
                          rule: self.matches(r'^(\w[\w.-]*/\w[\w.-]*)$')
                      private:
                        description: 'Whether a repository that is created is private. Default: true.'
                        type: boolean
              suspend:
                description: 'Stops the run at a checkpoint and frees its GPUs. Set it back to false to go on. Default: false.'
                type: boolean
              finish:
                description: 'Ends training now, even of a suspended run, and scores and publishes what has been learned. Set it back to false, and training goes on. Default: false.'
                type: boolean
          status:
            description: What has happened so far.
            type: object
            properties:
              state:
                description: The run's phase.
                enum:
                - Pending
                - Preparing
                - Queued
                - Training
                - Predicting
                - Evaluating
                - Suspended
                - Succeeded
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
              fingerprint:
                description: A hash of the recipe together with the content of its data, weights and tokenizer.
                type: string
              headline:
                description: The share of right answers before and after, with its metric named, such as exact 43% -> 87%.
                type: string
              accuracy:
                description: The tuned model's token accuracy on held-out rows, from 0 to 1.
                type: number
              selectedStep:
                description: With training.select best, the step that the result is from.
                type: integer
              finishedStep:
                description: The step at which spec.finish ended training. The result is then not the whole run's, and has a fingerprint of its own.
                type: integer
              adapterPath:
                description: The adapter's folder on the cluster. PEFT opens it as it is.
                type: string
              modelPath:
                description: The folder of the whole model, after full tuning or a merge. Transformers opens it as it is.
                type: string
              reportPath:
                description: report.html on the cluster.
                type: string
              answersPath:
                description: "JSON Lines on the cluster: each scored row, with both models' answers and their marks."
                type: string
              predictionsPath:
                description: 'Of the task predict, JSON Lines on the cluster: each row, with its prediction.'
                type: string
              scores:
                description: The base and the tuned model on the same rows. scores.json beside the report has any that do not fit here.
                required:
                - base
                - tuned
                - rows
                - prompts
                type: object
                properties:
                  base:
                    description: The model before training.
                    type: object
                    properties:
                      loss:
                        description: Loss per answer token, with teacher forcing. Absent where the rows have only prompts.
                        type: number
                      accuracy:
                        description: The share of answer tokens predicted right, with teacher forcing. Absent where loss is.
                        maximum: 1
                        minimum: 0
                        type: number
                      validCalls:
                        description: 'Of prompts that need a call: the answer parses as it stands, names offered tools and fits their schemas.'
                        maximum: 1
                        minimum: 0
                        type: number
                      exactCalls:
                        description: 'Of the same prompts: the calls equal the reference, in any order.'
                        maximum: 1
                        minimum: 0
                        type: number
                      falseCalls:
                        description: 'Of prompts that offer tools and need no call: the model made one.'
                        maximum: 1
                        minimum: 0
                        type: number
                      chatLoss:
                        description: Loss on the base model's own answers to bundled everyday prompts. A rise shows forgetting.
                        type: number
                      preferenceAccuracy:
                        description: 'Of pairs: the chosen answer is the likelier, per token.'
                        maximum: 1
                        minimum: 0
                        type: number
                      exactMatch:
                        description: 'Of answers that are no calls: equal to the reference, but for spaces at the ends.'
                        maximum: 1
                        minimum: 0
                        type: number
                      macroF1:
                        description: "Where the references are labels: the mean of each label's F1, so that a rare one counts as much as the rest."
                        maximum: 1
                        minimum: 0
                        type: number
                      validJson:
                        description: 'Where the references are JSON: the answer parses as it stands.'
                        maximum: 1
                        minimum: 0
                        type: number
                      jsonFields:
                        description: 'Where the references are JSON: the share of their fields that the answer has right.'
                        maximum: 1
                        minimum: 0
                        type: number
                      teacher.kl:
                        description: 'For distill: the KL divergence from the teacher, per answer token, in the direction of the loss.'
                        type: number
                      graders:
                        additionalProperties:
                          maximum: 1
                          minimum: 0
                          type: number
                        description: Each grader's mean mark.
                        type: object
                      failedMarks:
                        additionalProperties:
                          exclusiveMaximum: true
                          maximum: 9007199254740992
                          minimum: 0
                          type: integer
                        description: For each grader, the answers that it failed on. They are left out of its mean.
                        type: object
                      benchmarks:
                        additionalProperties:
                          maximum: 1
                          minimum: 0
                          type: number
                        description: Each benchmark's score.
                        type: object
                      cappedAnswers:
                        description: 'Generated answers that reached the length limit without ending. Default: 0.'
                        exclusiveMaximum: true
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      intervals:
                        additionalProperties:
                          items:
                            type: number
                          maxItems: 2
                          minItems: 2
                          type: array
                        description: For each metric, the two ends of its 95% confidence interval.
                        type: object
                  tuned:
                    description: The result, loaded from disk.
                    type: object
                    properties:
                      loss:
                        description: Loss per answer token, with teacher forcing. Absent where the rows have only prompts.
                        type: number
                      accuracy:
                        description: The share of answer tokens predicted right, with teacher forcing. Absent where loss is.
                        maximum: 1
                        minimum: 0
                        type: number
                      validCalls:
                        description: 'Of prompts that need a call: the answer parses as it stands, names offered tools and fits their schemas.'
                        maximum: 1
                        minimum: 0
                        type: number
                      exactCalls:
                        description: 'Of the same prompts: the calls equal the reference, in any order.'
                        maximum: 1
                        minimum: 0
                        type: number
                      falseCalls:
                        description: 'Of prompts that offer tools and need no call: the model made one.'
                        maximum: 1
                        minimum: 0
                        type: number
                      chatLoss:
                        description: Loss on the base model's own answers to bundled everyday prompts. A rise shows forgetting.
                        type: number
                      preferenceAccuracy:
                        description: 'Of pairs: the chosen answer is the likelier, per token.'
                        maximum: 1
                        minimum: 0
                        type: number
                      exactMatch:
                        description: 'Of answers that are no calls: equal to the reference, but for spaces at the ends.'
                        maximum: 1
                        minimum: 0
                        type: number
                      macroF1:
                        description: "Where the references are labels: the mean of each label's F1, so that a rare one counts as much as the rest."
                        maximum: 1
                        minimum: 0
                        type: number
                      validJson:
                        description: 'Where the references are JSON: the answer parses as it stands.'
                        maximum: 1
                        minimum: 0
                        type: number
                      jsonFields:
                        description: 'Where the references are JSON: the share of their fields that the answer has right.'
                        maximum: 1
                        minimum: 0
                        type: number
                      teacher.kl:
                        description: 'For distill: the KL divergence from the teacher, per answer token, in the direction of the loss.'
                        type: number
                      graders:
                        additionalProperties:
                          maximum: 1
                          minimum: 0
                          type: number
                        description: Each grader's mean mark.
                        type: object
                      failedMarks:
                        additionalProperties:
                          exclusiveMaximum: true
                          maximum: 9007199254740992
                          minimum: 0
                          type: integer
                        description: For each grader, the answers that it failed on. They are left out of its mean.
                        type: object
                      benchmarks:
                        additionalProperties:
                          maximum: 1
                          minimum: 0
                          type: number
                        description: Each benchmark's score.
                        type: object
                      cappedAnswers:
                        description: 'Generated answers that reached the length limit without ending. Default: 0.'
                        exclusiveMaximum: true
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      intervals:
                        additionalProperties:
                          items:
                            type: number
                          maxItems: 2
                          minItems: 2
                          type: array
                        description: For each metric, the two ends of its 95% confidence interval.
                        type: object
                  changes:
                    additionalProperties:
                      required:
                      - difference
                      - verdict
                      type: object
                      properties:
                        difference:
                          description: Tuned minus base, on the same prompts.
                          type: number
                        interval:
                          description: The two ends of its 95% confidence interval.
                          items:
                            type: number
                          maxItems: 2
                          minItems: 2
                          type: array
                        verdict:
                          description: better or worse only if chance is an unlikely cause.
                          enum:
                          - better
                          - worse
                          - unclear
                          type: string
                    description: For each metric, what tuning changed, from pairs of answers.
                    type: object
                  majority:
                    description: 'Where the references are labels: the exactMatch of always giving the commonest.'
                    maximum: 1
                    minimum: 0
                    type: number
                  rows:
                    description: Rows that were scored. Those with an answer are behind loss and accuracy.
                    exclusiveMaximum: true
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  prompts:
                    description: Rows that got a generated answer.
                    exclusiveMaximum: true
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  samples:
                    additionalProperties:
                      exclusiveMaximum: true
                      maximum: 9007199254740992
                      minimum: 0
                      type: integer
                    description: For each metric, the rows, prompts or pairs behind it.
                    type: object
                  headlineMetric:
                    description: The metric that says most about these rows.
                    type: string
                  datasets:
                    additionalProperties:
                      required:
                      - base
                      - tuned
                      - rows
                      - prompts
                      type: object
                      properties:
                        base:
                          description: The model before training.
                          type: object
                          properties:
                            loss:
                              description: Loss per answer token, with teacher forcing. Absent where the rows have only prompts.
                              type: number
                            accuracy:
                              description: The share of answer tokens predicted right, with teacher forcing. Absent where loss is.
                              maximum: 1
                              minimum: 0
                              type: number
                            validCalls:
                              description: 'Of prompts that need a call: the answer parses as it stands, names offered tools and fits their schemas.'
                              maximum: 1
                              minimum: 0
                              type: number
                            exactCalls:
                              description: 'Of the same prompts: the calls equal the reference, in any order.'
                              maximum: 1
                              minimum: 0
                              type: number
                            falseCalls:
                              description: 'Of prompts that offer tools and need no call: the model made one.'
                              maximum: 1
                              minimum: 0
                              type: number
                            chatLoss:
                              description: Loss on the base model's own answers to bundled everyday prompts. A rise shows forgetting.
                              type: number
                            preferenceAccuracy:
                              description: 'Of pairs: the chosen answer is the likelier, per token.'
                              maximum: 1
                              minimum: 0
                              type: number
                            exactMatch:
                              description: 'Of answers that are no calls: equal to the reference, but for spaces at the ends.'
                              maximum: 1
                              minimum: 0
                              type: number
                            macroF1:
                              description: "Where the references are labels: the mean of each label's F1, so that a rare one counts as much as the rest."
                              maximum: 1
                              minimum: 0
                              type: number
                            validJson:
                              description: 'Where the references are JSON: the answer parses as it stands.'
                              maximum: 1
                              minimum: 0
                              type: number
                            jsonFields:
                              description: 'Where the references are JSON: the share of their fields that the answer has right.'
                              maximum: 1
                              minimum: 0
                              type: number
                            teacher.kl:
                              description: 'For distill: the KL divergence from the teacher, per answer token, in the direction of the loss.'
                              type: number
                            graders:
                              additionalProperties:
                                maximum: 1
                                minimum: 0
                                type: number
                              description: Each grader's mean mark.
                              type: object
                            failedMarks:
                              additionalProperties:
                                exclusiveMaximum: true
                                maximum: 9007199254740992
                                minimum: 0
                                type: integer
                              description: For each grader, the answers that it failed on. They are left out of its mean.
                              type: object
                            benchmarks:
                              additionalProperties:
                                maximum: 1
                                minimum: 0
                                type: number
                              description: Each benchmark's score.
                              type: object
                            cappedAnswers:
                              description: 'Generated answers that reached the length limit without ending. Default: 0.'
                              exclusiveMaximum: true
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            intervals:
                              additionalProperties:
                                items:
                                  type: number
                                maxItems: 2
                                minItems: 2
                                type: array
                              description: For each metric, the two ends of its 95% confidence interval.
                              type: object
                        tuned:
                          description: The result, loaded from disk.
                          type: object
                          properties:
                            loss:
                              description: Loss per answer token, with teacher forcing. Absent where the rows have only prompts.
                              type: number
                            accuracy:
                              description: The share of answer tokens predicted right, with teacher forcing. Absent where loss is.
                              maximum: 1
                              minimum: 0
                              type: number
                            validCalls:
                              description: 'Of prompts that need a call: the answer parses as it stands, names offered tools and fits their schemas.'
                              maximum: 1
                              minimum: 0
                              type: number
                            exactCalls:
                              description: 'Of the same prompts: the calls equal the reference, in any order.'
                              maximum: 1
                              minimum: 0
                              type: number
                            falseCalls:
                              description: 'Of prompts that offer tools and need no call: the model made one.'
                              maximum: 1
                              minimum: 0
                              type: number
                            chatLoss:
                              description: Loss on the base model's own answers to bundled everyday prompts. A rise shows forgetting.
                              type: number
                            preferenceAccuracy:
                              description: 'Of pairs: the chosen answer is the likelier, per token.'
                              maximum: 1
                              minimum: 0
                              type: number
                            exactMatch:
                              description: 'Of answers that are no calls: equal to the reference, but for spaces at the ends.'
                              maximum: 1
                              minimum: 0
                              type: number
                            macroF1:
                              description: "Where the references are labels: the mean of each label's F1, so that a rare one counts as much as the rest."
                              maximum: 1
                              minimum: 0
                              type: number
                            validJson:
                              description: 'Where the references are JSON: the answer parses as it stands.'
                              maximum: 1
                              minimum: 0
                              type: number
                            jsonFields:
                              description: 'Where the references are JSON: the share of their fields that the answer has right.'
                              maximum: 1
                              minimum: 0
                              type: number
                            teacher.kl:
                              description: 'For distill: the KL divergence from the teacher, per answer token, in the direction of the loss.'
                              type: number
                            graders:
                              additionalProperties:
                                maximum: 1
                                minimum: 0
                                type: number
                              description: Each grader's mean mark.
                              type: object
                            failedMarks:
                              additionalProperties:
                                exclusiveMaximum: true
                                maximum: 9007199254740992
                                minimum: 0
                                type: integer
                              description: For each grader, the answers that it failed on. They are left out of its mean.
                              type: object
                            benchmarks:
                              additionalProperties:
                                maximum: 1
                                minimum: 0
                                type: number
                              description: Each benchmark's score.
                              type: object
                            cappedAnswers:
                              description: 'Generated answers that reached the length limit without ending. Default: 0.'
                              exclusiveMaximum: true
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            intervals:
                              additionalProperties:
                                items:
                                  type: number
                                maxItems: 2
                                minItems: 2
                                type: array
                              description: For each metric, the two ends of its 95% confidence interval.
                              type: object
                        changes:
                          additionalProperties:
                            required:
                            - difference
                            - verdict
                            type: object
                            properties:
                              difference:
                                description: Tuned minus base, on the same prompts.
                                type: number
                              interval:
                                description: The two ends of its 95% confidence interval.
                                items:
                                  type: number
                                maxItems: 2
                                minItems: 2
                                type: array
                              verdict:
                                description: better or worse only if chance is an unlikely cause.
                                enum:
                                - better
                                - worse
                                - unclear
                                type: string
                          description: For each metric, what tuning changed, from pairs of answers.
                          type: object
                        majority:
                          description: 'Where the references are labels: the exactMatch of always giving the commonest.'
                          maximum: 1
                          minimum: 0
                          type: number
                        rows:
                          description: Rows that were scored. Those with an answer are behind loss and accuracy.
                          exclusiveMaximum: true
                          maximum: 9007199254740992
                          minimum: 0
                          type: integer
                        prompts:
                          description: Rows that got a generated answer.
                          exclusiveMaximum: true
                          maximum: 9007199254740992
                          minimum: 0
                          type: integer
                        samples:
                          additionalProperties:
                            exclusiveMaximum: true
                            maximum: 9007199254740992
                            minimum: 0
                            type: integer
                          description: For each metric, the rows, prompts or pairs behind it.
                          type: object
                        headlineMetric:
                          description: The metric that says most about these rows.
                          type: string
                    description: The same for each named data set alone.
                    type: object
              data:
                description: What prepare found in the data.
                required:
                - rows
                - trainRows
                - holdoutRows
                - skippedRows
                - tokens
                - supervisedTokens
                type: object
                properties:
                  rows:
                    description: Rows read. For pretrain, all rows here are blocks.
                    exclusiveMaximum: true
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  trainRows:
                    description: Rows in one epoch, after shares are applied.
                    exclusiveMaximum: true
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  holdoutRows:
                    description: Rows kept for scoring.
                    exclusiveMaximum: true
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  skippedRows:
                    description: Rows that cannot be used. The log of prepare names them.
                    exclusiveMaximum: true
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  tokens:
                    description: Tokens in the training rows. For a task that samples its answers, in their prompts.
                    exclusiveMaximum: true
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  supervisedTokens:
                    description: How many of those belong to answers, and so are trained.
                    exclusiveMaximum: true
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  formats:
                    description: The format of each source's rows, in the order of datasets.
                    items:
                      type: string
                    type: array
              plan:
                description: What training needs, worked out before any GPU is asked for.
                required:
                - strategy
                - why
                - trainableParameters
                - trainedLayers
                - memoryPerGpuGiB
                - checkpointGiB
                - storageGiB
                - steps
                - estimatedGpuHours
                type: object
                properties:
                  strategy:
                    description: 'ddp: each GPU holds the whole model. fsdp: each holds a part.'
                    enum:
                    - ddp
                    - fsdp
                    type: string
                  mesh:
                    description: How the GPUs share the model.
                    required:
                    - replicate
                    - shard
                    - experts
                    type: object
                    properties:
                      replicate:
                        description: How many copies of the model there are.
                        exclusiveMaximum: true
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      shard:
                        description: How many GPUs share one copy.
                        exclusiveMaximum: true
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                      experts:
                        description: Over how many of those a mixture's experts are spread. 1 without expert parallelism.
                        exclusiveMaximum: true
                        maximum: 9007199254740992
                        minimum: 0
                        type: integer
                  why:
                    description: The reason for that strategy.
                    type: string
                  trainableParameters:
                    description: Parameters that training changes.
                    exclusiveMaximum: true
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  trainedLayers:
                    description: The kinds of layer that they belong to.
                    items:
                      type: string
                    type: array
                  memoryPerGpuGiB:
                    description: The estimated peak on each GPU.
                    type: number
                  checkpointGiB:
                    description: The size of one checkpoint.
                    type: number
                  storageGiB:
                    description: 'The most that the run has on disk at once: downloads, tokens, checkpoints and results.'
                    type: number
                  steps:
                    description: Optimiser steps.
                    exclusiveMaximum: true
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  estimatedGpuHours:
                    description: A rough estimate for training, from the arithmetic needed and the kind of GPU.
                    type: number
                  savings:
                    description: The optimizations in use. They save work, and give the same loss and gradients.
                    items:
                      enum:
                      - packing
                      - sharedPrefix
                      - lastLayer
                      - chunkedLoss
                      - fusedLora
                      - foldedLora
                      - oneDnn
                      - flashAttention
                      - compiledLayers
                      - groupedExperts
                      - linearAttention
                      - latestFlashAttention
                      - decodeGraph
                      type: string
                    type: array
                  skippedSavings:
                    additionalProperties:
                      type: string
                    description: Optimizations that this run does not support, each with the cause. The standard code runs in their place.
                    type: object
              warnings:
                description: What prepare found that may not be meant, such as fields that are left out. The report has them in full.
                items:
                  type: string
                type: array
              checks:
                additionalProperties:
                  required:
                  - passed
                  - detail
                  type: object
                  properties:
                    passed:
                      description: Whether all is well.
                      type: boolean
                    detail:
                      description: What was found, or the cause and what to do.
                      type: string
                description: What a run of slurmtune doctor found.
                type: object
              history:
                description: The newest 5 outcomes of earlier recipes, oldest first.
                items:
                  type: object
                  properties:
                    state:
                      description: The run's phase.
                      enum:
                      - Pending
                      - Preparing
                      - Queued
                      - Training
                      - Predicting
                      - Evaluating
                      - Suspended
                      - Succeeded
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
                    fingerprint:
                      description: A hash of the recipe together with the content of its data, weights and tokenizer.
                      type: string
                    headline:
                      description: The share of right answers before and after, with its metric named, such as exact 43% -> 87%.
                      type: string
                    accuracy:
                      description: The tuned model's token accuracy on held-out rows, from 0 to 1.
                      type: number
                    selectedStep:
                      description: With training.select best, the step that the result is from.
                      type: integer
                    finishedStep:
                      description: The step at which spec.finish ended training. The result is then not the whole run's, and has a fingerprint of its own.
                      type: integer
                    adapterPath:
                      description: The adapter's folder on the cluster. PEFT opens it as it is.
                      type: string
                    modelPath:
                      description: The folder of the whole model, after full tuning or a merge. Transformers opens it as it is.
                      type: string
                    reportPath:
                      description: report.html on the cluster.
                      type: string
                    answersPath:
                      description: "JSON Lines on the cluster: each scored row, with both models' answers and their marks."
                      type: string
                    predictionsPath:
                      description: 'Of the task predict, JSON Lines on the cluster: each row, with its prediction.'
                      type: string
                    scores:
                      description: The base and the tuned model on the same rows. scores.json beside the report has any that do not fit here.
                      required:
                      - base
                      - tuned
                      - rows
                      - prompts
                      type: object
                      properties:
                        base:
                          description: The model before training.
                          type: object
                          properties:
                            loss:
                              description: Loss per answer token, with teacher forcing. Absent where the rows have only prompts.
                              type: number
                            accuracy:
                              description: The share of answer tokens predicted right, with teacher forcing. Absent where loss is.
                              maximum: 1
                              minimum: 0
                              type: number
                            validCalls:
                              description: 'Of prompts that need a call: the answer parses as it stands, names offered tools and fits their schemas.'
                              maximum: 1
                              minimum: 0
                              type: number
                            exactCalls:
                              description: 'Of the same prompts: the calls equal the reference, in any order.'
                              maximum: 1
                              minimum: 0
                              type: number
                            falseCalls:
                              description: 'Of prompts that offer tools and need no call: the model made one.'
                              maximum: 1
                              minimum: 0
                              type: number
                            chatLoss:
                              description: Loss on the base model's own answers to bundled everyday prompts. A rise shows forgetting.
                              type: number
                            preferenceAccuracy:
                              description: 'Of pairs: the chosen answer is the likelier, per token.'
                              maximum: 1
                              minimum: 0
                              type: number
                            exactMatch:
                              description: 'Of answers that are no calls: equal to the reference, but for spaces at the ends.'
                              maximum: 1
                              minimum: 0
                              type: number
                            macroF1:
                              description: "Where the references are labels: the mean of each label's F1, so that a rare one counts as much as the rest."
                              maximum: 1
                              minimum: 0
                              type: number
                            validJson:
                              description: 'Where the references are JSON: the answer parses as it stands.'
                              maximum: 1
                              minimum: 0
                              type: number
                            jsonFields:
                              description: 'Where the references are JSON: the share of their fields that the answer has right.'
                              maximum: 1
                              minimum: 0
                              type: number
                            teacher.kl:
                              description: 'For distill: the KL divergence from the teacher, per answer token, in the direction of the loss.'
                              type: number
                            graders:
                              additionalProperties:
                                maximum: 1
                                minimum: 0
                                type: number
                              description: Each grader's mean mark.
                              type: object
                            failedMarks:
                              additionalProperties:
                                exclusiveMaximum: true
                                maximum: 9007199254740992
                                minimum: 0
                                type: integer
                              description: For each grader, the answers that it failed on. They are left out of its mean.
                              type: object
                            benchmarks:
                              additionalProperties:
                                maximum: 1
                                minimum: 0
                                type: number
                              description: Each benchmark's score.
                              type: object
                            cappedAnswers:
                              description: 'Generated answers that reached the length limit without ending. Default: 0.'
                              exclusiveMaximum: true
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            intervals:
                              additionalProperties:
                                items:
                                  type: number
                                maxItems: 2
                                minItems: 2
                                type: array
                              description: For each metric, the two ends of its 95% confidence interval.
                              type: object
                        tuned:
                          description: The result, loaded from disk.
                          type: object
                          properties:
                            loss:
                              description: Loss per answer token, with teacher forcing. Absent where the rows have only prompts.
                              type: number
                            accuracy:
                              description: The share of answer tokens predicted right, with teacher forcing. Absent where loss is.
                              maximum: 1
                              minimum: 0
                              type: number
                            validCalls:
                              description: 'Of prompts that need a call: the answer parses as it stands, names offered tools and fits their schemas.'
                              maximum: 1
                              minimum: 0
                              type: number
                            exactCalls:
                              description: 'Of the same prompts: the calls equal the reference, in any order.'
                              maximum: 1
                              minimum: 0
                              type: number
                            falseCalls:
                              description: 'Of prompts that offer tools and need no call: the model made one.'
                              maximum: 1
                              minimum: 0
                              type: number
                            chatLoss:
                              description: Loss on the base model's own answers to bundled everyday prompts. A rise shows forgetting.
                              type: number
                            preferenceAccuracy:
                              description: 'Of pairs: the chosen answer is the likelier, per token.'
                              maximum: 1
                              minimum: 0
                              type: number
                            exactMatch:
                              description: 'Of answers that are no calls: equal to the reference, but for spaces at the ends.'
                              maximum: 1
                              minimum: 0
                              type: number
                            macroF1:
                              description: "Where the references are labels: the mean of each label's F1, so that a rare one counts as much as the rest."
                              maximum: 1
                              minimum: 0
                              type: number
                            validJson:
                              description: 'Where the references are JSON: the answer parses as it stands.'
                              maximum: 1
                              minimum: 0
                              type: number
                            jsonFields:
                              description: 'Where the references are JSON: the share of their fields that the answer has right.'
                              maximum: 1
                              minimum: 0
                              type: number
                            teacher.kl:
                              description: 'For distill: the KL divergence from the teacher, per answer token, in the direction of the loss.'
                              type: number
                            graders:
                              additionalProperties:
                                maximum: 1
                                minimum: 0
                                type: number
                              description: Each grader's mean mark.
                              type: object
                            failedMarks:
                              additionalProperties:
                                exclusiveMaximum: true
                                maximum: 9007199254740992
                                minimum: 0
                                type: integer
                              description: For each grader, the answers that it failed on. They are left out of its mean.
                              type: object
                            benchmarks:
                              additionalProperties:
                                maximum: 1
                                minimum: 0
                                type: number
                              description: Each benchmark's score.
                              type: object
                            cappedAnswers:
                              description: 'Generated answers that reached the length limit without ending. Default: 0.'
                              exclusiveMaximum: true
                              maximum: 9007199254740992
                              minimum: 0
                              type: integer
                            intervals:
                              additionalProperties:
                                items:
                                  type: number
                                maxItems: 2
                                minItems: 2
                                type: array
                              description: For each metric, the two ends of its 95% confidence interval.
                              type: object
                        changes:
                          additionalProperties:
                            required:
                            - difference
                            - verdict
                            type: object
                            properties:
                              difference:
                                description: Tuned minus base, on the same prompts.
                                type: number
                              interval:
                                description: The two ends of its 95% confidence interval.
                                items:
                                  type: number
                                maxItems: 2
                                minItems: 2
                                type: array
                              verdict:
                                description: better or worse only if chance is an unlikely cause.
                                enum:
                                - better
                                - worse
                                - unclear
                                type: string
                          description: For each metric, what tuning changed, from pairs of answers.
                          type: object
                        majority:
                          description: 'Where the references are labels: the exactMatch of always giving the commonest.'
                          maximum: 1
                          minimum: 0
                          type: number
                        rows:
                          description: Rows that were scored. Those with an answer are behind loss and accuracy.
                          exclusiveMaximum: true
                          maximum: 9007199254740992
                          minimum: 0
                          type: integer
                        prompts:
                          description: Rows that got a generated answer.
                          exclusiveMaximum: true
                          maximum: 9007199254740992
                          minimum: 0
                          type: integer
                        samples:
                          additionalProperties:
                            exclusiveMaximum: true
                            maximum: 9007199254740992
                            minimum: 0
                            type: integer
                          description: For each metric, the rows, prompts or pairs behind it.
                          type: object
                        headlineMetric:
                          description: The metric that says most about these rows.
                          type: string
                        datasets:
                          additionalProperties:
                            required:
                            - base
                            - tuned
                            - rows
                            - prompts
                            type: object
                            properties:
                              base:
                                description: The model before training.
                                type: object
                                properties:
                                  loss:
                                    description: Loss per answer token, with teacher forcing. Absent where the rows have only prompts.
                                    type: number
                                  accuracy:
                                    description: The share of answer tokens predicted right, with teacher forcing. Absent where loss is.
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  validCalls:
                                    description: 'Of prompts that need a call: the answer parses as it stands, names offered tools and fits their schemas.'
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  exactCalls:
                                    description: 'Of the same prompts: the calls equal the reference, in any order.'
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  falseCalls:
                                    description: 'Of prompts that offer tools and need no call: the model made one.'
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  chatLoss:
                                    description: Loss on the base model's own answers to bundled everyday prompts. A rise shows forgetting.
                                    type: number
                                  preferenceAccuracy:
                                    description: 'Of pairs: the chosen answer is the likelier, per token.'
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  exactMatch:
                                    description: 'Of answers that are no calls: equal to the reference, but for spaces at the ends.'
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  macroF1:
                                    description: "Where the references are labels: the mean of each label's F1, so that a rare one counts as much as the rest."
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  validJson:
                                    description: 'Where the references are JSON: the answer parses as it stands.'
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  jsonFields:
                                    description: 'Where the references are JSON: the share of their fields that the answer has right.'
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  teacher.kl:
                                    description: 'For distill: the KL divergence from the teacher, per answer token, in the direction of the loss.'
                                    type: number
                                  graders:
                                    additionalProperties:
                                      maximum: 1
                                      minimum: 0
                                      type: number
                                    description: Each grader's mean mark.
                                    type: object
                                  failedMarks:
                                    additionalProperties:
                                      exclusiveMaximum: true
                                      maximum: 9007199254740992
                                      minimum: 0
                                      type: integer
                                    description: For each grader, the answers that it failed on. They are left out of its mean.
                                    type: object
                                  benchmarks:
                                    additionalProperties:
                                      maximum: 1
                                      minimum: 0
                                      type: number
                                    description: Each benchmark's score.
                                    type: object
                                  cappedAnswers:
                                    description: 'Generated answers that reached the length limit without ending. Default: 0.'
                                    exclusiveMaximum: true
                                    maximum: 9007199254740992
                                    minimum: 0
                                    type: integer
                                  intervals:
                                    additionalProperties:
                                      items:
                                        type: number
                                      maxItems: 2
                                      minItems: 2
                                      type: array
                                    description: For each metric, the two ends of its 95% confidence interval.
                                    type: object
                              tuned:
                                description: The result, loaded from disk.
                                type: object
                                properties:
                                  loss:
                                    description: Loss per answer token, with teacher forcing. Absent where the rows have only prompts.
                                    type: number
                                  accuracy:
                                    description: The share of answer tokens predicted right, with teacher forcing. Absent where loss is.
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  validCalls:
                                    description: 'Of prompts that need a call: the answer parses as it stands, names offered tools and fits their schemas.'
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  exactCalls:
                                    description: 'Of the same prompts: the calls equal the reference, in any order.'
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  falseCalls:
                                    description: 'Of prompts that offer tools and need no call: the model made one.'
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  chatLoss:
                                    description: Loss on the base model's own answers to bundled everyday prompts. A rise shows forgetting.
                                    type: number
                                  preferenceAccuracy:
                                    description: 'Of pairs: the chosen answer is the likelier, per token.'
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  exactMatch:
                                    description: 'Of answers that are no calls: equal to the reference, but for spaces at the ends.'
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  macroF1:
                                    description: "Where the references are labels: the mean of each label's F1, so that a rare one counts as much as the rest."
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  validJson:
                                    description: 'Where the references are JSON: the answer parses as it stands.'
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  jsonFields:
                                    description: 'Where the references are JSON: the share of their fields that the answer has right.'
                                    maximum: 1
                                    minimum: 0
                                    type: number
                                  teacher.kl:
                                    description: 'For distill: the KL divergence from the teacher, per answer token, in the direction of the loss.'
                                    type: number
                                  graders:
                                    additionalProperties:
                                      maximum: 1
                                      minimum: 0
                                      type: number
                                    description: Each grader's mean mark.
                                    type: object
                                  failedMarks:
                                    additionalProperties:
                                      exclusiveMaximum: true
                                      maximum: 9007199254740992
                                      minimum: 0
                                      type: integer
                                    description: For each grader, the answers that it failed on. They are left out of its mean.
                                    type: object
                                  benchmarks:
                                    additionalProperties:
                                      maximum: 1
                                      minimum: 0
                                      type: number
                                    description: Each benchmark's score.
                                    type: object
                                  cappedAnswers:
                                    description: 'Generated answers that reached the length limit without ending. Default: 0.'
                                    exclusiveMaximum: true
                                    maximum: 9007199254740992
                                    minimum: 0
                                    type: integer
                                  intervals:
                                    additionalProperties:
                                      items:
                                        type: number
                                      maxItems: 2
                                      minItems: 2
                                      type: array
                                    description: For each metric, the two ends of its 95% confidence interval.
                                    type: object
                              changes:
                                additionalProperties:
                                  required:
                                  - difference
                                  - verdict
                                  type: object
                                  properties:
                                    difference:
                                      description: Tuned minus base, on the same prompts.
                                      type: number
                                    interval:
                                      description: The two ends of its 95% confidence interval.
                                      items:
                                        type: number
                                      maxItems: 2
                                      minItems: 2
                                      type: array
                                    verdict:
                                      description: better or worse only if chance is an unlikely cause.
                                      enum:
                                      - better
                                      - worse
                                      - unclear
                                      type: string
                                description: For each metric, what tuning changed, from pairs of answers.
                                type: object
                              majority:
                                description: 'Where the references are labels: the exactMatch of always giving the commonest.'
                                maximum: 1
                                minimum: 0
                                type: number
                              rows:
                                description: Rows that were scored. Those with an answer are behind loss and accuracy.
                                exclusiveMaximum: true
                                maximum: 9007199254740992
                                minimum: 0
                                type: integer
                              prompts:
                                description: Rows that got a generated answer.
                                exclusiveMaximum: true
                                maximum: 9007199254740992
                                minimum: 0
                                type: integer
                              samples:
                                additionalProperties:
                                  exclusiveMaximum: true
                                  maximum: 9007199254740992
                                  minimum: 0
                                  type: integer
                                description: For each metric, the rows, prompts or pairs behind it.
                                type: object
                              headlineMetric:
                                description: The metric that says most about these rows.
                                type: string
                          description: The same for each named data set alone.
                          type: object
                type: array
            default:
              observedGeneration: -1
