{{- /* Refuses values that would install, and then not work. It renders nothing. */}}
{{- $values := .Values }}

{{- if and $values.nvme.enabled $values.redis.enabled }}
{{- fail "nvme.enabled and redis.enabled are both set, but a worker has one storage tier" }}
{{- end }}

{{- with $values.auth }}
{{- if and .existingSecret (or .apiKey .extraApiKeys .adminApiKey .clusterToken .hubToken) }}
{{- fail "auth.existingSecret replaces auth.apiKey, extraApiKeys, adminApiKey, clusterToken and hubToken: put them in that Secret" }}
{{- end }}
{{- if and (or .apiKey .extraApiKeys) (not .requireApiKey) }}
{{- fail "auth.apiKey and auth.extraApiKeys would be ignored, since auth.requireApiKey is false" }}
{{- end }}
{{- /* The schema could check this too, but its message would show the secret. */}}
{{- range $value, $secrets := dict "apiKey" (list .apiKey | compact) "adminApiKey" (list .adminApiKey | compact) "clusterToken" (list .clusterToken | compact) "extraApiKeys" .extraApiKeys }}
{{- range $secrets }}
{{- if not (regexMatch "^[!-~]([ -~]*[!-~])?$" .) }}
{{- fail (printf "auth.%s has a blank or malformed secret. Each must be one line of printable ASCII, with no space at either end" $value) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- if and $values.model.revision (regexMatch "^[/.~]" $values.model.path) }}
{{- fail "model.revision is for a model on the hub, but model.path is a folder" }}
{{- end }}

{{- with $values.model }}
{{- if and .draftRevision (regexMatch "^([/.~]|$)" (.draftPath | default "")) }}
{{- fail "model.draftRevision needs a model.draftPath on the hub" }}
{{- end }}
{{- if and .draftPath (not (or (include "baton.draftEnv" (list $ "prefill")) (include "baton.draftEnv" (list $ "decode")))) }}
{{- fail "model.draftPath would be ignored, since the speculative-algorithm of both pools takes no draft model" }}
{{- end }}
{{- end }}
{{- range $role := list "prefill" "decode" }}
{{- $algorithm := include "baton.algorithm" (list $ $role) }}
{{- if and (has $algorithm (list "standalone" "eagle3")) (not $values.model.draftPath) }}
{{- fail (printf "the speculative-algorithm %s of the %s workers needs model.draftPath" (upper $algorithm) $role) }}
{{- end }}
{{- end }}

{{- with $values.modelCache }}
{{- if and .existingClaim .hostPath }}
{{- fail "give modelCache.existingClaim or modelCache.hostPath, not both" }}
{{- end }}
{{- if and (or .existingClaim .hostPath) (not .enabled) }}
{{- fail "modelCache.existingClaim and modelCache.hostPath need modelCache.enabled" }}
{{- end }}
{{- end }}

{{- range $role := list "prefill" "decode" }}
{{- range $kind, $amounts := (get $values $role).resources }}
{{- if and (kindIs "map" $amounts) (hasKey $amounts $values.workers.gpuResource) }}
{{- fail (printf "%s.resources.%s has %s, but the chart derives the number of GPUs from %s.tp, dp and nodes. Remove it" $role $kind $values.workers.gpuResource $role) }}
{{- end }}
{{- end }}
{{- end }}

{{- /* The first rules repeat `ParallelConfig.check`, which would otherwise stop each Pod at start-up. */}}
{{- range $role := list "prefill" "decode" }}
{{- $pool := get $values $role }}
{{- $ranks := include "baton.ranks" (list $ $role) | int }}
{{- $nodes := include "baton.nodes" (list $ $role) | int }}
{{- $ep := $pool.ep | default 1 | int }}
{{- $has := printf "a %s worker has %d rank(s), dp x tp" $role $ranks }}
{{- if gt $ranks 1024 }}
{{- fail (print $has ", but the maximum is 1024") }}
{{- end }}
{{- if and (ne $ep 1) (ne $ep $ranks) }}
{{- fail (printf "%s. %s.ep must be that number or 1, not %d" $has $role $ep) }}
{{- end }}
{{- if mod $ranks $nodes }}
{{- fail (printf "%s, which the %d nodes of %s.nodes cannot share equally" $has $nodes $role) }}
{{- end }}
{{- if mod (div $ranks $nodes) $pool.tp }}
{{- if gt (int $pool.dp) 1 }}
{{- fail (printf "with %s.nodes %d a DP group would span several nodes, which is possible only with dp 1" $role $nodes) }}
{{- end }}
{{- if include "baton.hasHostTier" (list $ $role) }}
{{- fail (printf "the host tier, which nvme, redis and enable-hierarchical-cache turn on, needs a DP group's ranks on one node, but %s.tp spans %d nodes" $role $nodes) }}
{{- end }}
{{- end }}
{{- if gt $nodes 1 }}
{{- if semverCompare "<1.28.0-0" $.Capabilities.KubeVersion.Version }}
{{- fail (printf "%s.nodes needs Kubernetes 1.28 or later, which tells a Pod its index" $role) }}
{{- end }}
{{- with $values.modelCache }}
{{- if and .enabled (eq .accessMode "ReadWriteOnce") (not .existingClaim) (not .hostPath) }}
{{- fail (printf "%s.nodes is %d, but only one node can mount a modelCache of ReadWriteOnce" $role $nodes) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- with $values.planner }}
{{- $least := add (mul .minPrefill (include "baton.ranks" (list $ "prefill"))) (mul .minDecode (include "baton.ranks" (list $ "decode"))) }}
{{- if and .enabled (gt $least (int .maxGpus)) }}
{{- fail (printf "planner.minPrefill and planner.minDecode take %d GPUs, which is more than planner.maxGpus" $least) }}
{{- end }}
{{- end }}

{{- /* Pod security would refuse these Pods, while Helm reported success. */}}
{{- $needs := dict
  "rdma.enabled (IPC_LOCK)" $values.rdma.enabled
  "modelCache.hostPath" (and $values.modelCache.enabled $values.modelCache.hostPath)
  "nvme.hostPath" (and $values.nvme.enabled $values.nvme.hostPath) }}
{{- range $what, $isSet := $needs }}
{{- if $isSet }}
{{- $label := "pod-security.kubernetes.io/enforce" }}
{{- $level := dig "metadata" "labels" $label "privileged" (lookup "v1" "Namespace" "" $.Release.Namespace) }}
{{- if ne $level "privileged" }}
{{- fail (printf "the namespace %s enforces %s pod security, which forbids %s. Allow it with: kubectl label --overwrite namespace %s %s=privileged" $.Release.Namespace $level $what $.Release.Namespace $label) }}
{{- end }}
{{- end }}
{{- end }}

{{- /* With a host tier, a Pod's memory is limited to its request, and the worker would refuse to start within the default. */}}
{{- range $role := list "prefill" "decode" }}
{{- $pool := get $values $role }}
{{- $resources := $pool.resources | default dict }}
{{- $request := get ($resources.requests | default dict) "memory" }}
{{- $isSized := or (get ($resources.limits | default dict) "memory") (get ($values.workers.settings | default dict) "max-total-tokens") (get ($pool.settings | default dict) "max-total-tokens") }}
{{- if and (include "baton.hasHostTier" (list $ $role)) (eq $values.device "cuda") (eq (toString $request) "16Gi") (not $isSized) }}
{{- fail (printf "the host tier takes hicache-ratio times a GPU's KV pool, which the default of 16Gi seldom holds: set %s.resources.requests.memory or limits.memory" $role) }}
{{- end }}
{{- end }}
