# docs/guide/kubernetes.md is the guide. `make docs` generates values.schema.json from this file.

model:
  # A name on the Hugging Face hub, or a folder on a volume.
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  # A branch, a tag or a commit on the hub. Default: main. A branch or a tag is resolved once, and
  # every Pod then loads that commit, until the model, the revision or the cohort changes.
  revision: ""
  # The name that clients ask for. Default: the path.
  servedName: ""
  # A draft model or an EAGLE-3 head for speculative decoding, given like the path. A pool goes
  # without it if its settings have `speculative-algorithm: none` or `NGRAM`.
  draftPath: ""
  # Its branch, tag or commit on the hub, which is resolved once, as the model's is.
  draftRevision: ""

# cuda or cpu. It chooses the workers' image. With cuda, a worker gets a GPU for each rank.
device: cuda

image:
  # Where `make push REGISTRY=...` put the images. Leave it empty if the nodes already have them.
  registry: ""
  # Default: the chart's appVersion.
  tag: ""
  router: baton-router
  cuda: baton-worker-cuda
  cpu: baton-worker-cpu
  pullPolicy: IfNotPresent
  # The names of the Secrets with which to pull the images.
  pullSecrets: []

# The prefix of every name. Default: the release's name, with -baton if it lacks that word.
fullnameOverride: ""

# Names the set of routers and workers that work together. A router uses only workers of its own
# model and cohort. Default: the chart's appVersion, so that Baton's versions do not mix.
cohort: ""

# json or text.
logFormat: json

# The latency targets, in seconds. Workers schedule for them, and the routers, the alerts and the
# planner use them too. A change restarts all of those Pods.
targets:
  ttft: 2
  interToken: 0.1

auth:
  requireApiKey: true
  # These two are generated if they are empty. However you install the chart, they stay in the
  # release's Secret until you give new ones.
  apiKey: ""
  clusterToken: ""
  # More API keys, such as one for each team. Each key has its own cache, sessions and request ids.
  extraApiKeys: []
  # The key that may flush and abort for every caller. Without it, a single API key is the admin,
  # and among several keys none is.
  adminApiKey: ""
  # A Hugging Face token, for a gated or private model.
  hubToken: ""
  # A Secret of your own, which replaces the keys and tokens above. It must have cluster-token and
  # api-key (one key on each line), and may have admin-api-key and hub-token.
  existingSecret: ""

router:
  replicas: 2
  # Use "::" in an IPv6 cluster.
  host: 0.0.0.0
  # A router that is told to stop keeps serving for this long, so that proxies can drop it first.
  leaveSeconds: 5
  # Then its accepted requests get this long to finish. It exits as soon as they have.
  drainSeconds: 600
  # Flags of `baton router` without their dashes, such as `disaggregate: always`.
  settings: {}
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 4Gi}
  # These five go into the Pod's spec. The worker pools and the planner have them too.
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

service:
  type: ClusterIP
  port: 30000
  grpcPort: 30001
  annotations: {}

# What prefill and decode workers have in common.
workers:
  # Flags of `baton worker` without their dashes, such as `kv-cache-dtype: fp8_e4m3`.
  settings: {}
  env: []
  gpuResource: nvidia.com/gpu
  runtimeClassName: ""
  # The time to download, load and compile. A Pod that takes longer is restarted.
  startupSeconds: 1800
  # A stopping worker has this long to finish its requests, and the rest move to other workers. It
  # equals the router's, because after a change of model or KV format no worker can take them over.
  drainSeconds: 600
  # The size of /dev/shm, which counts against the memory limit as it fills.
  shmSize: 8Gi
  # An upgrade starts a new worker before it ends an old one, which takes spare GPUs.
  # Without spare GPUs, set maxSurge: 0 and maxUnavailable: 1. Workers that span nodes ignore both
  # values, and always stop before their replacements start.
  maxSurge: 1
  maxUnavailable: 0
  # How long a new worker must be ready before an old one stops, so that routers can switch to it.
  # Kubernetes may ignore it for workers that span nodes.
  minReadySeconds: 20

prefill:
  # The number of workers. Each has dp x tp ranks.
  replicas: 1
  # The tensor-parallel size of each DP group.
  tp: 1
  # The number of data-parallel (DP) attention groups, each with its own requests and KV cache.
  dp: 1
  # The expert-parallel size, which is dp x tp, or 1.
  ep: 1
  # The number of Pods in a worker. They divide its ranks equally, and start and restart together.
  nodes: 1
  # These override `workers.settings`.
  settings: {}
  # The resources of each Pod, to which the chart adds GPUs and RDMA devices. With a host tier, the
  # memory limit defaults to the request, which must be large enough for the tier.
  resources:
    requests: {cpu: "4", memory: 16Gi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# These values mean the same as under `prefill`.
decode:
  replicas: 1
  tp: 1
  dp: 1
  ep: 1
  nodes: 1
  settings: {}
  resources:
    requests: {cpu: "4", memory: 16Gi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Gives workers RDMA devices and IPC_LOCK, and makes them refuse to send KV over TCP.
rdma:
  enabled: false
  # The resource's name, as the device plugin advertises it.
  resource: rdma/rdma_shared_device_a
  count: 1
  # Multus networks to attach, which RoCE needs.
  networks: []

# A volume for downloaded models and compiled kernels, at /var/cache/baton in routers and workers.
# Without it, each new Pod downloads and compiles them again.
modelCache:
  enabled: false
  # A claim of your own, or a folder on every node that user 10001 may write. Default: a new claim.
  existingClaim: ""
  hostPath: ""
  storageClass: ""
  accessMode: ReadWriteMany
  size: 500Gi

# The KV cache's storage tier, on a local disk.
nvme:
  enabled: false
  sizeGiB: 512
  # A folder on every node that user 10001 may write. The node's workers share it, and it outlasts
  # them. Default: a volume of storageClass for each Pod.
  hostPath: ""
  storageClass: ""

# The KV cache's storage tier, in a Redis that all workers share.
redis:
  enabled: false
  sizeGiB: 16
  # A Secret whose key `url` names a Redis of your own. Default: the chart runs one.
  existingSecret: ""
  image: redis:7.4
  nodeSelector: {}
  tolerations: []

# Further volumes of routers and workers, as in a Pod's spec.
extraVolumes: []
extraVolumeMounts: []

# Sizes both pools for `targets`. Their `replicas` then no longer apply.
planner:
  enabled: false
  adviseOnly: false
  # The budget for both pools together. With device: cpu, it counts ranks.
  maxGpus: 8
  minPrefill: 1
  minDecode: 1
  intervalSeconds: 10
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The Ingress publishes the API, /health and /ready. Metrics and the status page stay private.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # These extend and override the annotations that keep NGINX from buffering streams.
  annotations: {}

disruptionBudget:
  enabled: true
  # It applies separately to the Pods of the routers, of prefill and of decode.
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # Who may call the routers, and who may read /metrics. Each is a list of NetworkPolicy peers, and
  # an empty list allows anyone.
  clients: []
  scrapers: []

monitoring:
  # ConfigMaps for Grafana's sidecar.
  dashboards:
    enabled: false
    labels: {grafana_dashboard: "1"}
    annotations: {}
  # These two need the Prometheus Operator, and the labels by which your Prometheus selects them.
  podMonitor:
    enabled: false
    interval: 15s
    labels: {}
  alerts:
    enabled: false
    labels: {}

# The user and the group of every Pod. null leaves them to the cluster, as OpenShift requires.
runAsUser: 10001
