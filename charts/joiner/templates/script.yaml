{{- if and (eq .Values.provider "exec") .Values.exec.script }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "joiner.name" . }}-script
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "joiner.labels" . | nindent 4 }}
data: {{- dict "provider" .Values.exec.script | toYaml | nindent 2 }}
{{- end }}
