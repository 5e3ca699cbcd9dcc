{{- $image := include "gpumemd.imageName" . }}
{{- $open := list "install" "-d" "-m" "0755" }}
{{- range $name, $_ := .Values.tenants }}
{{- $open = append $open (print "/run/gpumemd/tenants/" $name) }}
{{- end }}
{{- $env := dict "GPUMEMD_DIR" "/run/gpumemd/node" "NVIDIA_VISIBLE_DEVICES" "all" "NVIDIA_DRIVER_CAPABILITIES" "compute,utility" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpumemd.metadata" (list . "" dict) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpumemd.selector" . | nindent 6 }}
      app.kubernetes.io/component: daemon
  minReadySeconds: {{ int .Values.updateStrategy.minReadySeconds }}
  # A new pod takes over from the old one, which must still be there.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ toJson .Values.updateStrategy.maxSurge }}
      maxUnavailable: 0
  template:
    metadata:
      labels:
        {{- include "gpumemd.labels" . | nindent 8 }}
        app.kubernetes.io/component: daemon
      annotations:
        {{- with .Values.daemon.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        # Not a ConfigMap, which would change under the old pod too: a configuration that the new
        # daemon refuses must not stop the old one from restarting.
        gpumemd.toml: |
          {{- include "gpumemd.config" . | nindent 10 }}
    spec:
      {{- include "gpumemd.pod" . | nindent 6 }}
      {{- with .Values.daemon.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      initContainers:
        {{- include "gpumemd.prepare" (list . .Values.daemon.resources $image) | nindent 8 }}
        {{- if .Values.tenants }}
        # A pod that has its tenant's directory mounted may be of any user.
        {{- include "gpumemd.step" (list . "open" $open .Values.daemon.resources $image) | nindent 8 }}
        {{- end }}
      containers:
        - name: daemon
          {{- include "gpumemd.image" (list . $image) | nindent 10 }}
          command: [gpumemd, --config, /etc/gpumemd/gpumemd.toml, --takeover, --linger]
          env:
            {{- range $name, $value := merge dict .Values.daemon.env $env }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ int .Values.metrics.port }}}
          {{- /* The sockets would answer for whichever pod serves. A scrape takes the node's lock. */}}
          {{- $alive := dict "httpGet" (dict "path" "/metrics" "port" "metrics") }}
          {{- $ready := dict "httpGet" (dict "path" "/ready" "port" "metrics") }}
          {{- include "gpumemd.probes" (list $alive $ready) | nindent 10 }}
          resources: {{ toJson .Values.daemon.resources }}
          securityContext:
            {{- include "gpumemd.confinement" . | nindent 12 }}
          volumeMounts:
            {{- include "gpumemd.hostMount" . | nindent 12 }}
            - {name: config, mountPath: /etc/gpumemd, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        {{- include "gpumemd.hostVolume" . | nindent 8 }}
        - name: config
          downwardAPI:
            items:
              - path: gpumemd.toml
                fieldRef:
                  fieldPath: metadata.annotations['gpumemd.toml']
        - {name: tmp, emptyDir: {}}
