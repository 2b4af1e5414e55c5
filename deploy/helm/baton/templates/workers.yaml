{{- $common := .Values.workers }}
{{- $rdma := .Values.rdma }}
{{- $nvme := .Values.nvme }}
{{- $redis := .Values.redis }}
{{- range $role := list "prefill" "decode" }}
{{- $pool := get $.Values $role | deepCopy }}
{{- $workloads := include "baton.workloads" (list $ $role) | splitList " " }}
{{- $nodes := len $workloads }}
{{- $spans := gt $nodes 1 }}

{{- $resources := $pool.resources | default dict }}
{{- $limits := $resources.limits | default dict }}
{{- $own := dict "device" $.Values.device "tp-size" $pool.tp "drain-timeout" $common.drainSeconds }}
{{- range $setting, $size := dict "dp-size" $pool.dp "ep-size" $pool.ep "nnodes" $nodes }}
{{- if gt (int $size) 1 }}
{{- $_ := set $own $setting $size }}
{{- end }}
{{- end }}
{{- if eq $.Values.device "cuda" }}
{{- $_ := set $limits $common.gpuResource (div (include "baton.ranks" (list $ $role)) $nodes) }}
{{- $toleration := dict "key" $common.gpuResource "operator" "Exists" "effect" "NoSchedule" }}
{{- $_ = set $pool "tolerations" (append ($pool.tolerations | default list) $toleration | uniq) }}
{{- end }}
{{- if $rdma.enabled }}
{{- $_ := set $limits $rdma.resource $rdma.count }}
{{- $_ = set $own "transport" "rdma" }}
{{- with $rdma.networks }}
{{- $_ = set $pool "podAnnotations" (merge ($pool.podAnnotations | default dict) (dict "k8s.v1.cni.cncf.io/networks" (join "," .))) }}
{{- end }}
{{- end }}
{{- if $nvme.enabled }}
{{- $own = merge $own (dict "enable-hierarchical-cache" true "hicache-storage" "file:///var/cache/baton-kv/store" "hicache-storage-size-gb" $nvme.sizeGiB) }}
{{- else if $redis.enabled }}
{{- $own = merge $own (dict "enable-hierarchical-cache" true "hicache-storage-size-gb" $redis.sizeGiB) }}
{{- end }}
{{- /* A worker checks its host tier against this limit. Without one, workers that share a node would all count the same free memory. */}}
{{- if and (include "baton.hasHostTier" (list $ $role)) (not $limits.memory) }}
{{- $request := get ($resources.requests | default dict) "memory" }}
{{- $_ := set $limits "memory" (required (printf "the host tier needs %s.resources.requests.memory or limits.memory" $role) $request) }}
{{- end }}
{{- with $limits }}
{{- $_ := set $resources "limits" . }}
{{- end }}
{{- $meeting := first $workloads }}
{{- if $spans }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadataOf" (list $ $meeting) | nindent 2 }}
spec:
  clusterIP: None
  {{- /* A worker's other nodes find node 0 by this Service's DNS name, and no Pod is ready until they have. */}}
  publishNotReadyAddresses: true
  selector:
    {{- include "baton.machineSelector" (list $ $role 0 $nodes) | nindent 4 }}
  ports:
    - {name: meeting, port: 30003}
{{- end }}
{{- range $machine, $workload := $workloads }}
{{- $selector := include "baton.machineSelector" (list $ $role $machine $nodes) }}
---
apiVersion: apps/v1
kind: {{ $spans | ternary "StatefulSet" "Deployment" }}
metadata:
  {{- include "baton.metadataOf" (list $ $workload) | nindent 2 }}
spec:
  {{- if or (not $.Values.planner.enabled) $.Values.planner.adviseOnly }}
  replicas: {{ $pool.replicas }}
  {{- else }}
  {{- include "baton.plannedReplicas" (list $ ($spans | ternary "StatefulSet" "Deployment") $workload) | nindent 2 }}
  {{- end }}
  minReadySeconds: {{ $common.minReadySeconds }}
  {{- if $spans }}
  serviceName: {{ $meeting }}
  podManagementPolicy: Parallel
  {{- else }}
  progressDeadlineSeconds: {{ add $common.startupSeconds $common.drainSeconds $common.minReadySeconds 600 }}
  strategy:
    rollingUpdate: {{ pick $common "maxSurge" "maxUnavailable" | toJson }}
  {{- end }}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $selector | nindent 8 }}
        {{- /* Routers discover, and Prometheus scrapes, only node 0 of a worker. */}}
        {{- if not $machine }}
        baton/cohort: {{ include "baton.cohort" $ }}
        {{- end }}
      annotations:
        {{- include "baton.podAnnotations" (list $ $pool (eq $machine 0 | ternary 30000 0) $.Values.auth.clusterToken) | nindent 8 }}
    spec:
      {{- include "baton.pod" (list $ $pool) | nindent 6 }}
      serviceAccountName: {{ include "baton.name" $ }}-worker
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $common.drainSeconds 10 }}
      {{- with $common.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: worker
          image: {{ include "baton.image" (list $ $.Values.device) | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [{{ if $rdma.enabled }}with-ipc-lock, {{ end }}baton, worker, --role, {{ $role }}]
          env:
            {{- include "baton.servingEnv" $ | nindent 12 }}
            {{- include "baton.draftEnv" (list $ $role) | indent 12 }}
            - name: BATON_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- if $spans }}
            - name: WORKER_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - name: BATON_DIST_INIT_ADDR
              value: {{ $meeting }}-$(WORKER_INDEX).{{ $meeting }}:30003
            - name: BATON_NODE_RANK
              value: {{ quote $machine }}
            {{- end }}
            {{- if and $redis.enabled $redis.existingSecret }}
            - name: BATON_HICACHE_STORAGE
              valueFrom:
                secretKeyRef: {name: {{ $redis.existingSecret }}, key: url}
            {{- else if $redis.enabled }}
            {{- include "baton.redisPassword" $ | nindent 12 }}
            - name: BATON_HICACHE_STORAGE
              value: redis://:$(REDIS_PASSWORD)@{{ include "baton.name" $ }}-redis:6379/0
            {{- end }}
            {{- include "baton.settings" (list $own $common.settings $pool.settings) | indent 12 }}
            {{- with concat ($common.env | default list) ($pool.env | default list) }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            {{- if $machine }}
            - {name: http, containerPort: 30000}
            {{- else }}
            {{- include "baton.servingPorts" $ | nindent 12 }}
            {{- if $spans }}
            - {name: meeting, containerPort: 30003}
            {{- end }}
            {{- end }}
          {{- include "baton.probes" (list "/ready" "/ready" $common.startupSeconds) | nindent 10 }}
          resources: {{ toJson $resources }}
          securityContext:
            {{- if $rdma.enabled }}
            {{- /* with-ipc-lock gets the capability from a file, which counts as privilege escalation. */}}
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: true
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
            {{- else }}
            {{- include "baton.confined" $ | nindent 12 }}
            {{- end }}
          volumeMounts:
            {{- include "baton.servingMounts" $ | nindent 12 }}
            - {name: shm, mountPath: /dev/shm}
            {{- if $nvme.enabled }}
            - {name: kv, mountPath: /var/cache/baton-kv}
            {{- end }}
      volumes:
        {{- include "baton.servingVolumes" (list $ $.Values.modelCache.enabled) | nindent 8 }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ $common.shmSize }}}
        {{- if and $nvme.enabled $nvme.hostPath }}
        - name: kv
          hostPath: {path: {{ quote $nvme.hostPath }}, type: Directory}
        {{- else if $nvme.enabled }}
        - name: kv
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                {{- with $nvme.storageClass }}
                storageClassName: {{ quote . }}
                {{- end }}
                resources:
                  {{- /* The volume is a tenth larger than the tier, for the file system and the entries being written. */}}
                  requests: {storage: {{ mulf $nvme.sizeGiB 1.1 | ceil | int }}Gi}
        {{- end }}
{{- end }}
{{- end }}
{{- range $cohort := include "baton.liveCohorts" . | splitList " " }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list $ (print "workers-" $cohort)) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "baton.release" $ | nindent 4 }}
    baton/cohort: {{ $cohort }}
  ports:
    - {name: grpc, port: 30001, targetPort: grpc}
{{- end }}
