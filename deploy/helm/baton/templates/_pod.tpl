{{/* The fields that every Pod's spec begins with. Takes the root context and a component's values. */}}
{{- define "baton.pod" -}}
{{- $root := first . -}}
{{- /* With service links, a Service named `baton` would set the variable BATON_PORT. */ -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  {{- with $root.Values.runAsUser }}
  runAsUser: {{ int . }}
  runAsGroup: {{ int . }}
  fsGroup: {{ int . }}
  fsGroupChangePolicy: OnRootMismatch
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "affinity" }}
{{- with $value }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "baton.confined" -}}
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end -}}

{{/* Takes the root context, a component's values, the port to scrape or 0, and any secrets whose change should restart the Pod. */}}
{{- define "baton.podAnnotations" -}}
{{- $own := dict "checksum/secrets" (slice . 3 | toJson | sha256sum) -}}
{{- if and (index . 2) (not (first .).Values.monitoring.podMonitor.enabled) -}}
{{- $own = merge $own (dict "prometheus.io/scrape" "true" "prometheus.io/port" (index . 2 | toString)) -}}
{{- end -}}
{{- mergeOverwrite $own ((index . 1).podAnnotations | default dict) | toYaml -}}
{{- end -}}

{{/* Renders an environment variable for each setting. Takes a list of mappings, in which later ones override earlier ones. */}}
{{- define "baton.settings" -}}
{{- $all := dict -}}
{{- range . }}{{ range $name, $value := . }}{{ $_ := set $all $name $value }}{{ end }}{{ end -}}
{{- range $name, $value := $all }}
{{- if kindIs "slice" $value }}
{{- /* A repeatable flag's variable has a value on each line. */}}
{{- $value = join "\n" $value | default nil }}
{{- end }}
{{- if not (kindIs "invalid" $value) }}
- name: BATON_{{ $name | upper | replace "-" "_" }}
  {{- /* The value goes through JSON, because Helm would print a large number as 1e+06. */}}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | replace "$" "$$" | quote }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "baton.hubEnv" -}}
- name: HOME
  value: /var/cache/baton
{{- include "baton.secretVariable" (list . "HF_TOKEN" "hub-token" true) }}
{{- end -}}

{{/* The environment variables that routers and workers both have. */}}
{{- define "baton.servingEnv" -}}
{{- include "baton.hubEnv" . }}
{{- include "baton.secretVariable" (list . "BATON_CLUSTER_TOKEN" "cluster-token" false) }}
{{- include "baton.revisionEnv" . }}
{{- include "baton.settings" (list (dict "model-path" .Values.model.path "log-format" .Values.logFormat "port" 30000 "grpc-port" 30001)) }}
{{- include "baton.settings" (list (dict "ttft-target" .Values.targets.ttft "itl-target" .Values.targets.interToken)) }}
{{- end -}}

{{- define "baton.servingPorts" -}}
- {name: http, containerPort: 30000}
- {name: grpc, containerPort: 30001}
{{- end -}}

{{- define "baton.servingMounts" -}}
- {name: cache, mountPath: /var/cache/baton}
- {name: tmp, mountPath: /tmp}
{{- with .Values.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* Takes the root context, and whether the Pod has the model cache. */}}
{{- define "baton.servingVolumes" -}}
{{- $root := first . -}}
- name: cache
  {{- with $root.Values.modelCache }}
  {{- if not (last $) }}
  emptyDir: {}
  {{- else if .hostPath }}
  hostPath: {path: {{ quote .hostPath }}, type: Directory}
  {{- else }}
  persistentVolumeClaim:
    claimName: {{ .existingClaim | default (print (include "baton.name" $root) "-models") }}
  {{- end }}
  {{- end }}
- name: tmp
  emptyDir: {}
{{- with $root.Values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* Takes the startup probe's path, the readiness probe's path, and the seconds that a start may take. */}}
{{- define "baton.probes" -}}
startupProbe:
  httpGet: {path: {{ index . 0 }}, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: {{ div (add1 (index . 2)) 2 }}
readinessProbe:
  httpGet: {path: {{ index . 1 }}, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 2
livenessProbe:
  httpGet: {path: /live, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end -}}
