{{/*
Takes a model's path and its revision. Returns a non-empty string if that may be a branch or a tag on the
hub. The first router then resolves it in an init container, and every Pod reads that commit from a ConfigMap.
*/}}
{{- define "baton.needsResolving" -}}
{{- if and (first .) (not (or (regexMatch "^[/.~]" (first . | default "")) (regexMatch "^[0-9a-f]{40}$" (last . | default "")))) }}true{{ end -}}
{{- end -}}

{{/* The draft model's key in that ConfigMap. It does not change the cohort, because a drafter changes no answer. */}}
{{- define "baton.draftKey" -}}
{{ include "baton.cohort" . }}-draft-{{ list .Values.model.draftPath .Values.model.draftRevision | compact | toJson | sha256sum | trunc 8 }}
{{- end -}}

{{/* Takes the root context, the name of a setting, a model's path, its revision and its key in the ConfigMap. */}}
{{- define "baton.revisionVariable" -}}
{{- if include "baton.needsResolving" (slice . 2 4) }}
- name: BATON_{{ index . 1 | upper | replace "-" "_" }}
  valueFrom:
    configMapKeyRef: {name: {{ include "baton.name" (first .) }}-revisions, key: {{ last . }}}
{{- else }}
{{- include "baton.settings" (list (dict (index . 1) (index . 3 | default nil))) }}
{{- end }}
{{- end -}}

{{- define "baton.revisionEnv" -}}
{{- include "baton.revisionVariable" (list . "revision" .Values.model.path .Values.model.revision (include "baton.cohort" .)) }}
{{- end -}}

{{/* Takes the root context and a role. Returns the speculative algorithm of that role's workers, in lower case. */}}
{{- define "baton.algorithm" -}}
{{- $algorithm := "auto" -}}
{{- range list (first .).Values.workers.settings (get (first .).Values (last .)).settings -}}
{{- $algorithm = get (. | default dict) "speculative-algorithm" | default $algorithm -}}
{{- end -}}
{{- lower $algorithm -}}
{{- end -}}

{{/* Takes the root context and a role. Renders the draft model's variables, if that role's drafter can use one. */}}
{{- define "baton.draftEnv" -}}
{{- $model := (first .).Values.model }}
{{- if and $model.draftPath (not (has (include "baton.algorithm" .) (list "none" "ngram"))) }}
{{- include "baton.settings" (list (dict "speculative-draft-model-path" $model.draftPath)) }}
{{- include "baton.revisionVariable" (list (first .) "speculative-draft-model-revision" $model.draftPath $model.draftRevision (include "baton.draftKey" (first .))) }}
{{- end }}
{{- end -}}

{{/* The router's init containers, as the items of a list. It is empty if nothing needs resolving. */}}
{{- define "baton.revisionContainers" -}}
{{- $model := .Values.model }}
{{- range list (list "revision" $model.path $model.revision (include "baton.cohort" .)) (list "draft-revision" $model.draftPath $model.draftRevision (include "baton.draftKey" .)) }}
{{- if include "baton.needsResolving" (slice . 1 3) }}
- {{ include "baton.revisionContainer" (prepend . $) | indent 2 | trim }}
{{- end }}
{{- end }}
{{- end -}}

{{/*
Takes the root context, the container's name, a model's path, its revision and its key in the ConfigMap.
The container has the router's variables and volumes, so that it reaches the hub or a cache as the router does.
*/}}
{{- define "baton.revisionContainer" -}}
{{- $given := . -}}
{{- with first . -}}
name: {{ index $given 1 }}
image: {{ include "baton.image" (list . "router") | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [python3, -m, baton_router.deploy.revision]
args: {{ list (index $given 2) (index $given 3 | default "") "--config-map" .Release.Namespace (print (include "baton.name" .) "-revisions") (last $given) | toJson }}
env:
  {{- include "baton.hubEnv" . | nindent 2 }}
  {{- with .Values.router.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
resources: {{ toJson .Values.router.resources }}
securityContext:
  {{- include "baton.confined" . | nindent 2 }}
volumeMounts:
  {{- include "baton.servingMounts" . | nindent 2 }}
{{- end -}}
{{- end -}}
