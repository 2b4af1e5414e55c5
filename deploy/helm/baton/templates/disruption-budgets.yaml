{{- if .Values.disruptionBudget.enabled }}
{{- range list "router" "prefill" "decode" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "baton.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: {{ $.Values.disruptionBudget.maxUnavailable }}
  {{- /* A worker's other Pods are unready once one has gone, and may follow it at no cost. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "baton.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
