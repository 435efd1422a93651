# Generated from the models in slurmtune_api by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: finetunesweeps.slurmtune.dev
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
spec:
  group: slurmtune.dev
  scope: Namespaced
  names:
    kind: FineTuneSweep
    singular: finetunesweep
    plural: finetunesweeps
    categories:
    - slurmtune
    shortNames:
    - fts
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
    - name: Runs
      type: string
      jsonPath: .status.display.runs
    - name: Active
      type: string
      jsonPath: .status.runs.active
    - name: Failed
      type: string
      jsonPath: .status.runs.failed
    - name: GPU-Hours
      type: string
      jsonPath: .status.display.gpuHours
    - name: Best
      type: string
      jsonPath: .status.best
    - name: Objective
      type: string
      jsonPath: .status.display.objective
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Makes a FineTuneRun for each combination of some values, and ranks them.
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
            description: What to try. All of it can be edited.
            required:
            - template
            - parameters
            type: object
            x-kubernetes-validations:
            - message: search random needs maxRuns
              rule: "!has(self.search) || self.search != 'random' || has(self.maxRuns)"
            - message: the shares in qos must add up to 1
              rule: '!has(self.qos) || self.qos.size() == 0 || [self.qos.map(name, double(self.qos[name])).sum()].all(total, total > 0.98 && total < 1.02)'
            - message: objective must be a grader's or a reward's name, a benchmark's task, or one of loss, accuracy, validCalls, exactCalls, falseCalls, chatLoss, preferenceAccuracy, exactMatch, macroF1, validJson, jsonFields, teacher.kl
              rule: "!has(self.objective) || (has(self.template.evaluation) ? self.objective in ['loss', 'accuracy', 'validCalls', 'exactCalls', 'falseCalls', 'chatLoss', 'preferenceAccuracy', 'exactMatch', 'macroF1', 'validJson', 'jsonFields', 'teacher.kl'] || (has(self.template.evaluation.graders) && self.template.evaluation.graders.exists(g, g.name == self.objective)) || (has(self.template.evaluation.benchmarks) && self.template.evaluation.benchmarks.exists(b, b.task == self.objective)) : self.objective in ['loss', 'accuracy', 'validCalls', 'exactCalls', 'falseCalls', 'chatLoss', 'preferenceAccuracy', 'exactMatch', 'macroF1', 'validJson', 'jsonFields', 'teacher.kl']) || (has(self.template.rft) && has(self.template.rft.rewards) && self.template.rft.rewards.exists(w, w.name == self.objective)) || (self.objective == 'rft.rewards' && has(self.template.task) && self.template.task == 'rft')"
            - message: "finish applies to one run: set it on that run, or set the sweep's suspend"
              rule: '!has(self.template.finish) || !self.template.finish'
            properties:
              template:
                description: The spec that every run starts from.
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
              parameters:
                description: What differs among the runs. Adding a value starts only the new runs, and removing one deletes its runs.
                items:
                  required:
                  - path
                  - values
                  type: object
                  properties:
                    path:
                      description: A field of a run's spec, such as training.learningRate or datasets[0].share.
                      maxLength: 128
                      type: string
                      x-kubernetes-validations:
                      - message: must be a path such as training.learningRate or datasets[0].share
                        rule: self.matches(r'^(\w+(\.\w+|\[[0-9]{1,2}\])*)$')
                    values:
                      description: The values to try.
                      items:
                        x-kubernetes-preserve-unknown-fields: true
                      maxItems: 1000
                      minItems: 1
                      type: array
                maxItems: 12
                minItems: 1
                type: array
              search:
                description: 'grid: every combination, up to 1,000. random: maxRuns of them. Default: grid.'
                enum:
                - grid
                - random
                type: string
              maxRuns:
                description: How many combinations random draws. A grid that is larger is refused.
                maximum: 1000
                minimum: 1
                type: integer
              seed:
                description: 'The seed of the random search. Default: 0.'
                exclusiveMaximum: true
                maximum: 2147483648
                minimum: 0
                type: integer
              maxParallel:
                description: 'The most runs under way at once. Default: 4.'
                maximum: 1000
                minimum: 1
                type: integer
              qos:
                additionalProperties:
                  exclusiveMinimum: true
                  maximum: 1
                  minimum: 0
                  type: number
                description: "For each QoS, its share of all runs and of maxParallel, rounded up. Default: the template's QoS."
                maxProperties: 16
                type: object
              objective:
                description: "The tuned model's score that ranks the runs: a metric such as exactMatch, a grader or a benchmark. rft.rewards is the weighted mean of the rewards, which the task rft takes if none is given. distill takes teacher.kl. Default: loss."
                maxLength: 64
                type: string
              earlyStopping:
                description: "Suspends a run whose held-out loss, or reward, is clearly behind the others', by the median stopping rule. Default: false."
                type: boolean
              budget:
                description: A limit on all runs together, over the sweep's life. It holds even while the operator is down.
                type: object
                properties:
                  gpuHours:
                    description: "The most GPU hours: of a run's current recipe, or of a sweep's or an endpoint's life. Reaching it suspends the work at a checkpoint; raise it to go on."
                    exclusiveMinimum: true
                    minimum: 0
                    type: number
              suspend:
                description: 'Stops every run at a checkpoint. Set it back to false to go on. Default: false.'
                type: boolean
          status:
            description: What has happened so far.
            type: object
            properties:
              gpuHours:
                description: 'GPU hours. Default: 0.'
                type: number
              cost:
                description: Those hours at the profile's price.
                type: number
              state:
                description: The sweep's phase.
                enum:
                - Pending
                - Running
                - Suspended
                - Succeeded
                - Failed
                type: string
              reason:
                description: One word for why it waits or failed.
                type: string
              message:
                description: A sentence with the result, or the cause and what to do.
                type: string
              runs:
                description: How many runs are in each state.
                type: object
                properties:
                  total:
                    description: 'Combinations in the sweep. Default: 0.'
                    type: integer
                  waiting:
                    description: 'Runs that have not started, or that wait for more of the budget. Default: 0.'
                    type: integer
                  active:
                    description: 'Runs under way. Default: 0.'
                    type: integer
                  succeeded:
                    description: 'Runs that have succeeded. Default: 0.'
                    type: integer
                  failed:
                    description: 'Runs that have failed, at their gate too. Default: 0.'
                    type: integer
                  stopped:
                    description: 'Runs that were stopped early, or by a budget of their own. Default: 0.'
                    type: integer
                  skipped:
                    description: 'Runs that were never created, since another with the same inputs failed in prepare. Default: 0.'
                    type: integer
              best:
                description: The run with the best objective, among those that have succeeded.
                type: string
              leaderboard:
                description: The 50 best runs, best first. Those with no score, or a failed gate, come last.
                items:
                  required:
                  - name
                  - values
                  type: object
                  properties:
                    name:
                      description: The run.
                      type: string
                    values:
                      description: Its value for each parameter's path.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    state:
                      description: Its state.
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
                      description: Its reason, or StoppedEarly.
                      type: string
                    objective:
                      description: Its score.
                      type: number
                    headline:
                      description: Its headline.
                      type: string
                    gpuHours:
                      description: 'Its GPU hours. Default: 0.'
                      type: number
                type: array
              conditions:
                description: Ready once succeeded; Reconciling while work goes on; Stalled when failed or out of budget; Suspended.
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
                  runs:
                    description: The RUNS column.
                    type: string
                  gpuHours:
                    description: The GPU-HOURS column.
                    type: string
                  objective:
                    description: The OBJECTIVE column.
                    type: string
              work:
                description: The operator's internal state. It is no part of the API.
                type: object
                properties:
                  rerun:
                    description: The last value of the rerun annotation.
                    type: string
                  spent:
                    additionalProperties:
                      type: object
                      properties:
                        gpuHours:
                          description: 'GPU hours. Default: 0.'
                          type: number
                        cost:
                          description: Those hours at the profile's price.
                          type: number
                    description: What each run has spent, by its uid, and under the key gone what deleted runs had.
                    type: object
            default:
              observedGeneration: -1
        x-kubernetes-validations:
        - message: metadata.name also goes in a label, so it can have up to 63 characters
          rule: self.metadata.name.size() <= 63
