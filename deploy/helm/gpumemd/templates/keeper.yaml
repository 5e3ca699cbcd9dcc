{{- include "gpumemd.refuseLoss" . }}
{{- $release := include "gpumemd.keeperRelease" . | fromJson -}}
# Holds the pools' descriptors while no daemon runs. It needs no GPU.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpumemd.metadata" (list . "-keeper" dict) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpumemd.selector" . | nindent 6 }}
      app.kubernetes.io/component: keeper
  # During a rollout, Kubernetes deletes an old pod that is not ready even if the new one cannot
  # start. So only the daemon is ever rolled, while this holds its pools.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        {{- set (include "gpumemd.labels" . | fromYaml) "app.kubernetes.io/version" $release.version | toYaml | nindent 8 }}
        app.kubernetes.io/component: keeper
      {{- with .Values.keeper.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "gpumemd.pod" . | nindent 6 }}
      initContainers:
        {{- include "gpumemd.prepare" (list . .Values.keeper.resources $release.image) | nindent 8 }}
      containers:
        - name: keeper
          {{- include "gpumemd.image" (list . $release.image) | nindent 10 }}
          command: [gpumemd, --keeper, --takeover, --linger]
          env:
            - {name: GPUMEMD_DIR, value: /run/gpumemd/node}
          {{- $check := dict "exec" (dict "command" (list "gpumemd" "--check-keeper")) }}
          {{- include "gpumemd.probes" (list $check $check) | nindent 10 }}
          resources: {{ toJson .Values.keeper.resources }}
          securityContext:
            {{- include "gpumemd.confinement" . | nindent 12 }}
          volumeMounts:
            {{- include "gpumemd.hostMount" . | nindent 12 }}
      volumes:
        {{- include "gpumemd.hostVolume" . | nindent 8 }}
