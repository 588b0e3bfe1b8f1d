{{/* The label remuda/operator. A value of over 63 characters is cut, and ends in a digest. */}}
{{- define "CHART.operatorLabel" -}}
  {{- $whole := printf "%s.CHART" .Release.Namespace -}}
  {{- if le (len $whole) 63 -}}
    {{- $whole -}}
  {{- else -}}
    {{- $kept := ternary 57 56 (regexMatch "^.{56}[a-z0-9]" $whole) -}}
    {{- trunc $kept $whole }}-{{ trunc (int (sub 62 $kept)) (sha256sum $whole) -}}
  {{- end -}}
{{- end -}}

{{/* The image, as a YAML string. */}}
{{- define "CHART.image" -}}
  {{- $values := .Values.image -}}
  {{- $image := required "this chart names no image; set image.repository" $values.repository -}}
  {{- /* A tag such as 20270101 arrives as a number, which only toJson writes without an exponent. */ -}}
  {{- $tag := ternary "" (toJson $values.tag | trimAll "\"") (kindIs "invalid" $values.tag) -}}
  {{- if $tag -}}
    {{- $image = printf "%s:%s" $image $tag -}}
  {{- else if not $values.digest -}}
    {{- $image = printf "%s:%s" $image (replace "+" "_" .Chart.AppVersion) -}}
  {{- end -}}
  {{- with $values.digest -}}
    {{- $image = printf "%s@%s" $image . -}}
  {{- end -}}
  {{- toJson $image -}}
{{- end -}}

{{/* The number of pods of an operator that holds no Lease. */}}
{{- define "CHART.singleReplica" -}}
  {{- if gt (int .Values.replicas) 1 -}}
    {{- fail "replicas can be at most 1: this operator has neither leader election nor sharding, so two pods would both act on each object" -}}
  {{- end -}}
  {{- int .Values.replicas -}}
{{- end -}}

{{/*
Takes the context, and the name and the versions of a CRD that the operator installs too. Gives a spec as JSON, or {}.

Helm 4 applies on the server, which refuses a change to a field that the operator has applied too. So once the operator has
written the CRD, Helm 4 gets the spec that the cluster has, and the new release's pods upgrade it when they start. The pods
would keep a version that the chart has dropped, so Helm gets the chart's own spec then, and reports the conflict.
*/}}
{{- define "CHART.liveSpec" -}}
  {{- $spec := dict -}}
  {{- if semverCompare ">=4.0.0-0" (first .).Capabilities.HelmVersion.Version -}}
    {{- $live := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" (index . 1) -}}
    {{- range dig "metadata" "managedFields" (list) $live -}}
      {{- if eq .manager "remuda-operator" -}}
        {{- $spec = $live.spec -}}
      {{- end -}}
    {{- end -}}
    {{- $_ := unset (dig "conversion" "webhook" "clientConfig" (dict) $spec) "caBundle" -}}
    {{- range $spec.versions -}}
      {{- if not (has .name (slice $ 2)) -}}
        {{- $spec = dict -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- toJson $spec -}}
{{- end -}}
