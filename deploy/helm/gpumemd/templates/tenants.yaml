{{- /*
A claim, so that a tenant's pods need no hostPath: with one they could mount any tenant's
directory. The volume has no node affinity, and so is the directory of whichever node runs the pod.
*/}}
{{- range $tenant, $settings := .Values.tenants }}
{{- range $namespace := $settings.namespaces }}
{{- $volume := printf "%s.%s.%s" (include "gpumemd.name" $) $tenant $namespace }}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ quote $volume }}
  labels:
    {{- include "gpumemd.labels" $ | nindent 4 }}
spec:
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Mi}
  storageClassName: ""
  persistentVolumeReclaimPolicy: Retain
  claimRef: {namespace: {{ quote $namespace }}, name: gpumemd-{{ $tenant }}}
  hostPath:
    path: {{ printf "%s/tenants/%s" $.Values.hostDirectory $tenant | quote }}
    type: Directory
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gpumemd-{{ $tenant }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "gpumemd.labels" $ | nindent 4 }}
spec:
  accessModes: [ReadOnlyMany]
  resources:
    requests: {storage: 1Mi}
  storageClassName: ""
  volumeName: {{ quote $volume }}
{{- end }}
{{- end }}
