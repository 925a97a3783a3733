{{/* The name is truncated so that a controller's name can be appended. */}}
{{- define "joiner.name" -}}
{{- ternary .Release.Name (printf "%s-joiner" .Release.Name) (contains "joiner" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{- define "joiner.selector" -}}
app.kubernetes.io/name: joiner
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "joiner.labels" -}}
{{ include "joiner.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* A quantity of memory in mebibytes, rounded up. */}}
{{- define "joiner.mebibytes" -}}
{{- $units := dict "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "m" 1e-3 -}}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) -}}
{{- divf (mulf (trimSuffix $unit (toString .)) (get $units $unit | default 1)) $units.Mi | ceil | int64 -}}
{{- end -}}

{{/*
Validates the values, and returns the generated declarations for the chosen provider. `helm lint`
only prints a failure and goes on, so it gets those of kwok if none is chosen.
*/}}
{{- define "joiner.declared" -}}
{{- $provider := .Values.provider -}}
{{- if not $provider -}}
  {{- fail "set provider to exec, aws or cluster-api, or to kwok for simulated nodes in a test cluster" -}}
{{- end -}}
{{- if and (eq $provider "exec") (eq (empty .Values.exec.script) (empty .Values.exec.command)) -}}
  {{- fail "provider exec needs one of exec.script (--set-file exec.script=FILE) and exec.command" -}}
{{- end -}}
{{- if and (eq $provider "aws") (not (.Values.aws).clusterName) -}}
  {{- fail "provider aws needs aws.clusterName" -}}
{{- end -}}
{{- if and (.Values.aws).existingServiceAccount (.Values.aws).serviceAccountAnnotations -}}
  {{- fail "aws.serviceAccountAnnotations cannot be added to aws.existingServiceAccount; set only one" -}}
{{- end -}}
{{- if and (eq $provider "cluster-api") (not (and (.Values.clusterAPI).cluster (.Values.clusterAPI).providerIDPrefix)) -}}
  {{- fail "provider cluster-api needs clusterAPI.cluster (NAMESPACE/NAME) and clusterAPI.providerIDPrefix (such as aws://)" -}}
{{- end -}}
{{- if and (.Values.leaderElection).name (ne .Values.mode "single") -}}
  {{- fail "leaderElection.name needs mode single, because only one process can hold a Lease" -}}
{{- end -}}
{{- $text := .Files.Get (printf "generated/%s.yaml" ($provider | default "kwok")) -}}
{{- $controllers := (fromYaml $text).controllers -}}
{{- range .Values.controllers -}}
  {{- if not (hasKey $controllers .) -}}
    {{- fail (printf "the %s controller does not run with provider %s" . $provider) -}}
  {{- end -}}
{{- end -}}
{{- $flags := list -}}
{{- range $controllers -}}
  {{- $flags = concat $flags .flags -}}
{{- end -}}
{{- range $flag, $_ := .Values.flags -}}
  {{- if has $flag (list "leader-election-name" "leader-election-namespace") -}}
    {{- fail (printf "set leaderElection.%s in place of flags.%s, so that the chart grants that Lease" (trimPrefix "leader-election-" $flag) $flag) -}}
  {{- else if has $flag (list "cluster-name" "interruption-queue") -}}
    {{- fail (printf "set aws.%s in place of flags.%s" (camelcase $flag | untitle) $flag) -}}
  {{- else if not (has $flag $flags) -}}
    {{- fail (printf "flags.%s is not a flag that can be set here; those are: %s" $flag ($flags | uniq | sortAlpha | join ", ")) -}}
  {{- end -}}
{{- end -}}
{{- $text -}}
{{- end -}}

{{/* Takes the clusterAPI values and generated rules, and fills in CLUSTER, KIND and GROUP. */}}
{{- define "joiner.managementRules" -}}
{{- $values := first . -}}
{{- if not $values.infrastructureKinds -}}
  {{- fail "set clusterAPI.infrastructureKinds to the kinds that Joiner may create, such as {AWSMachine}" -}}
{{- end -}}
{{- $rules := list -}}
{{- range $rule := last . -}}
  {{- if has "GROUP" $rule.apiGroups -}}
    {{- range $role := list "bootstrap" "infrastructure" -}}
      {{- range get $values (printf "%sKinds" $role) | default list -}}
        {{- $parts := splitn "." 2 . -}}
        {{- $group := $parts._1 | default (printf "%s.cluster.x-k8s.io" $role) -}}
        {{- $kind := trimSuffix "Template" $parts._0 | lower -}}
        {{- $rules = append $rules (toJson $rule | replace "KIND" $kind | replace "GROUP" $group | fromJson) -}}
      {{- end -}}
    {{- end -}}
  {{- else -}}
    {{- $rules = append $rules (toJson $rule | replace "CLUSTER" (base $values.cluster) | fromJson) -}}
  {{- end -}}
{{- end -}}
{{- toJson $rules -}}
{{- end -}}

{{/*
The processes to deploy, as a JSON array. Each has a name, a component, a command, args, RBAC rules
by place, whether it runs the exec script and watches pods, the Secret with its management
cluster's kubeconfig, and the aws values if it calls AWS.
*/}}
{{- define "joiner.processes" -}}
{{- $declared := include "joiner.declared" . | fromYaml -}}
{{- $chosen := .Values.controllers | default (keys $declared.controllers) | sortAlpha -}}
{{- $isSingle := eq .Values.mode "single" -}}
{{- $clusterAPI := .Values.clusterAPI | default dict -}}
{{- $election := .Values.leaderElection | default dict -}}
{{- $namespaces := dict "Release" .Release.Namespace "Election" ($election.namespace | default .Release.Namespace) -}}
{{- /* Where the rules name a controller's own Lease, a Lease for the whole process replaces it. */ -}}
{{- range $controller := ternary $declared.controllers dict (not (empty $election.name)) -}}
  {{- range $controller.rules.Election -}}
    {{- if has "update" .verbs -}}
      {{- $_ := set . "resourceNames" (list $election.name) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if .Values.ownerReferencesEnforced -}}
  {{- $rules := $declared.controllers.registration.rules -}}
  {{- $_ := set $rules "Cluster" (append $rules.Cluster (dict "apiGroups" (list "") "resources" (list "nodes") "verbs" (list "delete"))) -}}
{{- end -}}
{{- $processes := list -}}
{{- range $members := ternary (list $chosen) (chunk 1 $chosen) $isSingle -}}
  {{- $all := dict "flags" list -}}
  {{- $rules := dict -}}
  {{- range $members -}}
    {{- $controller := get $declared.controllers . -}}
    {{- $_ := set $all "flags" (concat $all.flags $controller.flags) -}}
    {{- range list "needsProvider" "takesNodeClass" "watchesPods" -}}
      {{- $_ := set $all . (or (index $all .) (get $controller .)) -}}
    {{- end -}}
    {{- range $place, $more := $controller.rules -}}
      {{- if eq $place "Management" -}}
        {{- if $clusterAPI.kubeconfigSecret -}}
          {{- continue -}}
        {{- end -}}
        {{- $more = include "joiner.managementRules" (list $clusterAPI $more) | fromJsonArray -}}
        {{- $place = dir $clusterAPI.cluster -}}
      {{- end -}}
      {{- $place = get $namespaces $place | default $place -}}
      {{- $_ := set $rules $place (concat (get $rules $place | default list) $more | uniq) -}}
    {{- end -}}
  {{- end -}}

  {{- $name := include "joiner.name" $ -}}
  {{- $process := dict "name" $name "component" "all" "command" "joiner" -}}
  {{- $args := list "run" (printf "--controllers=%s" (join "," $members)) -}}
  {{- if not $isSingle -}}
    {{- $only := first $members -}}
    {{- $process = dict "name" (printf "%s-%s" $name $only) "component" $only "command" (printf "joiner-%s" $only) -}}
    {{- $args = list -}}
  {{- end -}}
  {{- $runsScript := and $all.needsProvider (eq $.Values.provider "exec") -}}
  {{- if $all.needsProvider -}}
    {{- $args = append $args (printf "--provider=%s" $.Values.provider) -}}
  {{- else if $all.takesNodeClass -}}
    {{- $args = append $args (printf "--node-class=%s" $declared.nodeClass) -}}
  {{- end -}}
  {{- if $runsScript -}}
    {{- $args = append $args (printf "--exec-command=%s" ($.Values.exec.command | default "/etc/joiner/script/provider")) -}}
  {{- end -}}
  {{- if and $all.needsProvider (eq $.Values.provider "aws") -}}
    {{- $_ := set $process "aws" $.Values.aws -}}
    {{- $args = append $args (printf "--cluster-name=%s" $.Values.aws.clusterName) -}}
    {{- /* YAML reads an unquoted off as false. */ -}}
    {{- with ternary "off" $.Values.aws.interruptionQueue (kindIs "bool" $.Values.aws.interruptionQueue) -}}
      {{- $args = append $args (printf "--interruption-queue=%s" .) -}}
    {{- end -}}
  {{- end -}}
  {{- if and $all.needsProvider (eq $.Values.provider "cluster-api") -}}
    {{- $args = append $args (printf "--cluster-api-cluster=%s" $clusterAPI.cluster) -}}
    {{- $args = append $args (printf "--cluster-api-provider-id-prefix=%s" $clusterAPI.providerIDPrefix) -}}
    {{- with $clusterAPI.kubeconfigSecret -}}
      {{- $args = append $args "--cluster-api-kubeconfig=/etc/joiner/management/value" -}}
      {{- $_ := set $process "kubeconfigSecret" . -}}
    {{- end -}}
  {{- end -}}
  {{- range $key, $value := $election -}}
    {{- if $value -}}
      {{- $args = append $args (printf "--leader-election-%s=%s" $key $value) -}}
    {{- end -}}
  {{- end -}}
  {{- range $flag, $value := $.Values.flags -}}
    {{- if has $flag $all.flags -}}
      {{- /* Helm reads numbers as floats, and would print a large one with an exponent. */ -}}
      {{- $args = append $args (printf "--%s=%v" $flag (ternary (int64 $value) $value (kindIs "float64" $value))) -}}
    {{- end -}}
  {{- end -}}
  {{- $processes = append $processes (merge $process (dict "args" $args "rules" $rules "runsScript" $runsScript "watchesPods" $all.watchesPods)) -}}
{{- end -}}
{{- toJson $processes -}}
{{- end -}}
