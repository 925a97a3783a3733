{{- range $process := include "joiner.processes" . | fromJsonArray }}
{{- if not (.aws).existingServiceAccount }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "joiner.labels" $ | nindent 4 }}
  {{- with or (.aws).serviceAccountAnnotations (and .runsScript $.Values.exec.serviceAccountAnnotations) }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- range $place, $rules := .rules }}
{{- $kind := ternary "ClusterRole" "Role" (eq $place "Cluster") }}
{{- /* Releases of one name in two namespaces must not share a role. */}}
{{- $name := printf "%s:%s" $.Release.Namespace $process.name }}
{{- $metadata := dict "name" $name "labels" (include "joiner.labels" $ | fromYaml) }}
{{- if eq $kind "Role" }}
{{- $_ := set $metadata "namespace" $place }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- toYaml $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ ($process.aws).existingServiceAccount | default $process.name | quote }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
