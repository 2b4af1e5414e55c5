{{- $router := .Values.router }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" (list . "router") | nindent 2 }}
spec:
  replicas: {{ $router.replicas }}
  progressDeadlineSeconds: {{ add .Values.workers.startupSeconds 600 }}
  strategy:
    {{- /* All new routers start at once, because a new cohort's routers must be up before the old workers leave. */}}
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "baton.selector" (list . "router") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "baton.selector" (list . "router") | nindent 8 }}
      annotations:
        {{- include "baton.podAnnotations" (list . $router 30000 .Values.auth.clusterToken .Values.auth.apiKey .Values.auth.extraApiKeys .Values.auth.adminApiKey) | nindent 8 }}
    spec:
      {{- include "baton.pod" (list . $router) | nindent 6 }}
      serviceAccountName: {{ include "baton.name" . }}-router
      terminationGracePeriodSeconds: {{ add $router.leaveSeconds $router.drainSeconds 10 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            {{- include "baton.anyOf" (list . "router") | nindent 12 }}
      {{- with include "baton.revisionContainers" . }}
      initContainers:
        {{- trim . | nindent 8 }}
      {{- end }}
      containers:
        - name: router
          image: {{ include "baton.image" (list . "router") | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [baton, router]
          env:
            {{- include "baton.servingEnv" . | nindent 12 }}
            {{- include "baton.routerKeys" . | indent 12 }}
            {{- $own := dict
              "host" $router.host
              "discovery" (printf "kubernetes://%s/%s" .Release.Namespace (include "baton.workersService" .))
              "served-model-name" (.Values.model.servedName | default nil)
              "drain-timeout" $router.drainSeconds }}
            {{- include "baton.settings" (list $own $router.settings) | indent 12 }}
            {{- with $router.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            {{- include "baton.servingPorts" . | nindent 12 }}
          {{- /* A new router gets no clients until it has workers. After that, it stays ready even if it loses them. */}}
          {{- include "baton.probes" (list "/health" "/ready" .Values.workers.startupSeconds) | nindent 10 }}
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ quote $router.leaveSeconds }}]
          resources: {{ toJson $router.resources }}
          securityContext:
            {{- include "baton.confined" . | nindent 12 }}
          volumeMounts:
            {{- include "baton.servingMounts" . | nindent 12 }}
      volumes:
        {{- /* Routers do not mount a ReadWriteOnce cache. They may run on any node, and would take it away from the workers. */}}
        {{- $cache := .Values.modelCache }}
        {{- $oneNode := and (eq $cache.accessMode "ReadWriteOnce") (not $cache.existingClaim) (not $cache.hostPath) }}
        {{- $holdsModel := hasPrefix "/var/cache/baton/" .Values.model.path }}
        {{- include "baton.servingVolumes" (list . (and $cache.enabled (or $holdsModel (not $oneNode)))) | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list . "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "baton.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
