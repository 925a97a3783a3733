{{- $values := .Values }}
{{- $tag := $values.image.tag | default .Chart.AppVersion | trimPrefix "@" }}
{{- $image := printf "%s%s%s" $values.image.repository (ternary "@" ":" (hasPrefix "sha256:" $tag)) $tag }}
{{- /* A digest names one image, so no other can be derived from it. */}}
{{- $execImage := ternary $image (printf "%s-exec" $image) (contains "@" $image) }}
{{- range include "joiner.processes" . | fromJsonArray }}
{{- $selector := set (include "joiner.selector" $ | fromYaml) "app.kubernetes.io/component" .component }}
{{- $exec := ternary $values.exec dict .runsScript }}
{{- $annotations := deepCopy ($values.podAnnotations | default dict) }}
{{- $volumes := $values.volumes | default list }}
{{- $mounts := $values.volumeMounts | default list }}
{{- if .runsScript }}
{{- $volumes = append $volumes (dict "name" "tmp" "emptyDir" dict) }}
{{- $mounts = append $mounts (dict "name" "tmp" "mountPath" "/tmp") }}
{{- end }}
{{- with $exec.script }}
{{- /* Joiner asks a script for its info only at the start. */}}
{{- $_ := set $annotations "joiner/script-checksum" (sha256sum .) }}
{{- $volumes = append $volumes (dict "name" "script" "configMap" (dict "name" (printf "%s-script" (include "joiner.name" $)) "defaultMode" 0555)) }}
{{- $mounts = append $mounts (dict "name" "script" "mountPath" "/etc/joiner/script" "readOnly" true) }}
{{- end }}
{{- with $exec.filesSecret }}
{{- $volumes = append $volumes (dict "name" "secret" "secret" (dict "secretName" .)) }}
{{- $mounts = append $mounts (dict "name" "secret" "mountPath" "/etc/joiner/secret" "readOnly" true) }}
{{- end }}
{{- with .kubeconfigSecret }}
{{- $volumes = append $volumes (dict "name" "management" "secret" (dict "secretName" .)) }}
{{- $mounts = append $mounts (dict "name" "management" "mountPath" "/etc/joiner/management" "readOnly" true) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "joiner.labels" $ | nindent 4 }}
spec:
  replicas: {{ $values.replicas }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge dict $selector ($values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ (.aws).existingServiceAccount | default .name | quote }}
      {{- with (.aws).dnsPolicy }}
      dnsPolicy: {{ . }}
      {{- end }}
      # Every flag is also a variable, so a Service called "metrics" would set --metrics-port.
      enableServiceLinks: false
      {{- if .runsScript }}
      # The pod's pause process is then PID 1, and reaps the processes that a script leaves behind.
      shareProcessNamespace: true
      {{- end }}
      {{- $optional := merge (pick $values "priorityClassName" "nodeSelector" "tolerations" "affinity") (dict "securityContext" $values.podSecurityContext "imagePullSecrets" $values.image.pullSecrets "volumes" $volumes) }}
      {{- range $key, $value := $optional }}
      {{- with $value }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- toYaml $selector | nindent 14 }}
      containers:
        - name: joiner
          image: {{ ternary ($exec.image | default $execImage) $image .runsScript | quote }}
          imagePullPolicy: {{ $values.image.pullPolicy }}
          command: [{{ .command }}]
          args: {{- toYaml .args | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: health, containerPort: 8081}
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            timeoutSeconds: 5
          {{- with $exec.envSecret }}
          envFrom:
            # Joiner removes the prefix for the script. Without it, a key could set one of its flags.
            - prefix: EXEC_ENV_
              secretRef: {name: {{ quote . }}}
          {{- end }}
          {{- $size := ternary "withPods" "withoutPods" .watchesPods }}
          {{- $resources := get $values.resources .component | default (get $values.resources $size) }}
          {{- if and $exec.memory (not (get $values.resources .component)) (dig "limits" "memory" "" ($resources | default dict)) }}
          {{- $total := add (include "joiner.mebibytes" $resources.limits.memory) (include "joiner.mebibytes" $exec.memory) }}
          {{- $resources = merge (dict "limits" (dict "memory" (printf "%dMi" $total))) $resources }}
          {{- end }}
          {{- range $key, $value := dict "resources" $resources "securityContext" $values.securityContext "env" $values.env "volumeMounts" $mounts }}
          {{- with $value }}
          {{- dict $key . | toYaml | nindent 10 }}
          {{- end }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- if $values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "joiner.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
{{- end }}
{{- end }}
