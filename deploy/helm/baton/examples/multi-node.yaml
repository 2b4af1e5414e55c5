# DeepSeek V3.2 in FP8 on three nodes of eight 141 GB GPUs: prefill under TP 8 on one, and a decode
# worker of 16 attention-DP groups on the other two. The sizes are sums: it has not run on GPUs.
model:
  path: deepseek-ai/DeepSeek-V3.2

workers:
  # The first start downloads about 700 GB.
  startupSeconds: 7200
  maxSurge: 0
  maxUnavailable: 1

prefill:
  tp: 8
  resources:
    requests: {cpu: "32", memory: 256Gi}

decode:
  dp: 16
  ep: 16
  nodes: 2
  settings:
    # For each group.
    max-running-requests: 32
  # For each of its two Pods.
  resources:
    requests: {cpu: "32", memory: 256Gi}

# Tokens cross between the two nodes twice in every layer of experts.
rdma:
  enabled: true
  resource: rdma/rdma_shared_device_a

# All three nodes mount it, so give a storageClass that offers ReadWriteMany.
modelCache:
  enabled: true
  size: 1000Gi
