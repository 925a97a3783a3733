#!/bin/sh
# A provider that lends the hosts in a file to claims: `kubeadm join` over SSH on create, and
# `kubeadm reset` on delete. docs/hosts.md is its manual. It runs jq, kubectl, od, sleep and ssh.
#
#   HOSTS_DIR              the folder with hosts.csv, ssh-key, known_hosts and, outside a pod,
#                          kubeconfig (default /etc/joiner/secret)
#   HOSTS_GIVE_UP_SECONDS  how long delete tries to reset a host whose Node is not Ready (default 300)
#
# The ConfigMap kube-system/joiner-hosts is the record of which claim has which host. A host is
# written there before it is touched, and removed only after it has been reset.
# shellcheck disable=SC2016
set -eu

input=null inventory=null stored=null nodes=null name='' claim=''
record_url=/api/v1/namespaces/kube-system/configmaps/joiner-hosts

# A message can quote a file or a host, so it loses its control characters.
clean() { printf '%s' "$1" | jq -Rsr 'gsub("[[:cntrl:]]+"; " ")'; }
fail() { clean "$1" >&2; exit 1; }
refuse() { printf '{"error": "%s"}\n' "$1"; fail "$2"; }

# Runs a jq filter on the record, which maps a host's name to its entry. Data reaches jq only as
# data. An entry's state is creating, running, terminating, failed or held. A failed host has been reset
# and is free. A held one could not be reset.
ask() {
  printf '%s\n' "$input" "$inventory" "$stored" "$nodes" | jq -nrc --arg name "$name" '
    input as $in | input as $hosts | input as $stored | input as $nodes |
    def stop($why): "\($why)\n" | halt_error(1);
    def provider_id: "ssh://\(.name)/\(.claimUID)";
    def lent: .[] | select(.state != "held" and .state != "failed");
    def is_open: . == null or .state == "failed";
    def instance: {clusterID, claimUID, instanceType, zone, state, capacityType: (.capacityType // "on-demand"),
                   providerID: (if .state == "creating" then null else provider_id end)};
    def listed: $hosts[] | select(.name == $name);
    # A host that has the name of a Node is in use, whoever joined it.
    def free: . as $record | $hosts[] | select(($record[.name] | is_open) and $nodes[.name].deleting != false);
    $stored.data // {} | map_values(fromjson) | '"$1"
}

# Whether a filter gives true. If jq fails, the script ends, so that a failure is never an answer.
holds() {
  verdict=$(ask "$1") || exit 1
  [ "$verdict" = true ]
}

# The list of hosts

read_inventory() {
  [ -r hosts.csv ] || fail "cannot read $PWD/hosts.csv"
  inventory=$(jq -Rsc '
    def stop($why): "hosts.csv: \($why)\n" | gsub("[^ -~\n]"; "?") | halt_error(1);
    def trimmed: sub("^[\\s\u00a0]+"; "") | sub("[\\s\u00a0]+$"; "");
    # Between quotes, a separator or a # is text. It stands aside, as a private character, until the line is split.
    def masked: split("\"") | if length % 2 == 0 then . else [to_entries[] | if .key % 2 == 0 then .value
      else .value | explode | map(if IN(9, 32, 35, 44, 59) then . + 57344 else . end) | implode end] end | join("\"");
    def unmasked: explode | map(if . >= 57344 and . < 57408 then . - 57344 else . end) | implode;
    def ends_in_quotes: (split("\"") | length % 2 == 0) and test("^(?!\\s*#)(.*[,;\t])?\"([^\"]|\"\")*$");
    def separator: trimmed | [match("[,;]"), match("\t")][0].string // "(?<=\\S)\\s+(?=\\S)";
    def cells($separator): split($separator; null) | map(trimmed | ltrimstr("\"") | rtrimstr("\"") | unmasked | trimmed);
    def twice: group_by(.) | map(select(length > 1)[0])[0] // empty;
    def is_resource: test("^(hugepages-|[a-z0-9-]+[.][a-z0-9.-]+/)[A-Za-z0-9_.-]+$");
    def known: "name", "address", "cpu", "memory", "disk", "pods", "arch", "type", "zone", "price", "user", "port", "capacitytype";
    def shortened: [., range(length) as $at | .[:$at] + .[$at + 1:]];
    # What a title stands for. Any other column is for people, unless it looks like a slip.
    def column:
      (ascii_downcase | gsub("[\\s\u00a0_-]"; "")) as $word
      | if $word | startswith("label:") then sub("^[^:]*:"; "") | trimmed
          | {"kubernetes.io/arch": "arch", "topology.kubernetes.io/zone": "zone", "node.kubernetes.io/instance-type": "type",
             "karpenter.sh/capacity-type": "capacitytype"}[.] // "label:\(.)"
        elif is_resource then . elif $word == "ephemeralstorage" then "disk"
        elif $word | IN(known, "") then $word
        elif ($word | IN("gpu", "gpus")) or (ascii_downcase | is_resource)
        then stop("name the column \(.[:80] | tojson) exactly after its resource, such as nvidia.com/gpu")
        else . as $title | ($word[:20] | shortened) as $like
          | first((known | select(shortened - $like != shortened)), ({ip: "address", ipaddress: "address"}[$word] // empty)
                  | stop("the column \($title[:80] | tojson) looks like \(.); correct it, or give it another title")) // "-" end;
    def field($key; $form; $example):
      if .[$key] == null then stop("line \(.line) has no \($key)")
      elif .[$key] | test("^(\($form))$"; "i") then .[$key]
      else stop("line \(.line): the \($key) \(.[$key][:80] | tojson) is not \($example)") end;
    # A comma before three digits may also separate thousands.
    def number: "[0-9]{1,12}([.][0-9]{1,9})?(e[+-]?0?[0-9])?|0,[0-9]{1,9}|[0-9]{1,6},[0-9]{1,2}";
    # Without the addition, jq 1.7 keeps the spelling of a number, and 8.0 would name another type than 8.
    def value: split(",") | join(".") | tonumber + 0;
    def parts: capture("(?<n>[0-9.,]+(e[+-]?[0-9]+)?)[ \u00a0]?(?<unit>[kMGT]?)(?<i>i?)"; "i") | .n |= value | .unit |= ascii_upcase;
    def amount($key):
      field($key; "(?=.*[1-9])((\(number))[ \u00a0]?[kMGT]i?B?|[0-9]{7,15})"; "an amount with a unit, such as 64Gi")
      | parts | "\(.n)\(.unit + (.i | ascii_downcase) | if . == "K" then "k" else . end)";
    def power: {"": 0, K: 1, M: 2, G: 3, T: 4}[.unit];
    def gigabytes: parts | .n * pow(1000; power - 3);
    def bytes: parts | .n * pow(if .i == "" then 1000 else 1024 end; power) | round;
    def label_value($key): field($key; "[a-z0-9]([a-z0-9_.-]{0,61}[a-z0-9])?"; "a label value, such as rack-1");
    def host($resources):
      {address: .name, user: "root", port: "22", arch: "amd64", pods: "110", capacitytype: "on-demand"} + . | . as $row
      | ([$resources[] as $key | select(.[$key] // "0" | test("^0([.,]0)?$") | not) | {($key): (if $key | startswith("hugepages-") then amount($key)
           else field($key; "[0-9]{1,9}([.,]0)?"; "a whole number") | value end)}] | add // {}) as $further
      | {
        line,
        name: field("name"; "(?!.{64})([a-z0-9]([a-z0-9-]*[a-z0-9])?([.](?!$)|$))+"; "a Node name") | ascii_downcase,
        address: field("address"; "[a-z0-9][a-z0-9._-]*|[0-9a-f.]*(:[0-9a-f.]*){2,}"; "a host name or an IP address"),
        user: field("user"; "[a-z_][a-z0-9_.-]*"; "a user name"),
        port: field("port"; "[1-9][0-9]{0,4}"; "a port"),
        zone: (if .zone then label_value("zone") else "" end),
        capacityType: field("capacitytype"; "on[ _-]?demand|spot|reserved"; "on-demand, spot or reserved")
          | ascii_downcase | (if startswith("on") then "on-demand" else . end),
        arch: field("arch"; "amd64|arm64|ppc64le|s390x"; "amd64, arm64, ppc64le or s390x") | ascii_downcase,
        labels: ([(keys[] | select(startswith("label:"))) as $key | {($key[6:]): label_value($key)}] | add // {}),
        capacity: ({cpu: field("cpu"; "(?=.*[1-9])(\(number)|[0-9]{1,9}m)"; "a number above 0, such as 8, 7.5 or 1930m")
                      | (if ascii_downcase | endswith("m") then .[:-1] | value / 1000 else value end),
                    memory: amount("memory"), pods: field("pods"; "[1-9][0-9]{0,4}"; "a number") | tonumber}
                   + (if .disk then {"ephemeral-storage": amount("disk")} else {} end) + $further)
      }
      | .price = if $row.price then $row | field("price"; "[$€£]? ?(\(number))[ \u00a0]?[$€£]?"; "a number, such as 0.25") | parts.n
                 else (.capacity | .cpu * 300 + (.memory | gigabytes) * 40 | round) / 10000
                      + ([$further | to_entries[] | select(.key | endswith("/gpu")).value] | add // 0) end
      | .instanceType = if $row.type then $row | label_value("type") else
          [(.capacity | "\(.cpu)cpu", .memory, .["ephemeral-storage"] // empty), (.arch | select(. != "amd64")),
           # Labels and further resources would not fit into a name, so a checksum stands for them.
           ([$further, .labels | to_entries[] | "\(.key)=\(.value)"] | select(length > 0) | sort | join(",")
            | reduce explode[] as $code (0; (. * 131 + $code) % 999983) | tostring)]
          | join("-") | ascii_downcase end
      # Joiner takes huge pages out of a capacity, and an allocatable amount already lacks them.
      | ([$further | to_entries[] | select(.key | startswith("hugepages-")).value | bytes] | add) as $pages
      | if $pages then .capacity.memory |= "\(bytes + $pages)" else . end;
    def agree(key; same; $what):
      (group_by(key)[] | unique_by(same) | select(length > 1)
       | stop("lines \(.[0].line) and \(.[1].line) have the type \(.[0].instanceType) but not the same \($what); give each a type of its own")), .;

    if length > 500000 then stop("it is larger than 500 kB")
    elif .[:99] | explode | any(. == 0) then stop("it is UTF-16 or not text; save it as UTF-8") else . end
    | ltrimstr("\ufeff") | split("\r\n") | map(split("\r") | join("\n")) | join("\n") | split("\n")
    | if length > 5000 then stop("it has more than 5000 lines")
      elif any(length > 1000) then stop("line \(map(length > 1000) | index(true) + 1) has more than 1000 characters")
      else . end
    # A quoted note may have several lines.
    | [foreach (to_entries[], null) as $next ({};
        if .is_open and ($next == null or (.text | length > 5000)) then stop("line \(.line) opens a quote and does not close it")
        elif .is_open then .text += " " + $next.value else {line: ($next.key + 1), text: ($next.value // "")} end
        | .is_open = (.text | ends_in_quotes); select(.is_open | not))]
    | [.[] | .text |= (masked | sub("^\\s*#.*|\\s#(\\s.*)?$"; "")) | select(.text | test("[^\\s,;\"]"))]
    | if length == 0 then stop("it is empty; its first line names the columns, such as name,address,cpu,memory") else . end
    # A title may stand above the header.
    | .[(.[:10] | map(.text | ascii_downcase | cells(separator) | any(. == "name") and any(IN("cpu", "memory"))) | index(true))
        // stop("line \(.[0].line) must name the columns, such as name,address,cpu,memory"):]
    | if length > 1001 then stop("it has more than 1000 hosts") else . end
    | (.[0].text | separator) as $separator
    | (.[0].text | cells($separator) | map(column)) as $columns
    | ($columns | map(select(is_resource))) as $resources
    | ($columns - ["", "-"] | twice | stop("the column \(.) appears twice")),
      ($columns[] | select(test("^label:(?!([a-z0-9][a-z0-9.-]*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$)"))
       | stop("the column \(.[:80] | tojson) does not name a label")),
      .[1:]
    | map(.line as $line | .text | cells($separator)
          | if length < ($columns | length) and ($separator | length) > 1
            then stop("line \($line) has fewer values than there are columns") else . end
          | [to_entries[] | select(.value != "") | .key = ($columns[.key] // "")] | from_entries
          | if has("") then stop("line \($line) has more values than there are columns") else . end
          | .line = $line | host($resources))
    | ((map(.name), map("\(.address | ascii_downcase) port \(.port)")) | twice | stop("the host \(.) appears twice")), .
    | agree(.instanceType; [.capacity, .arch]; "size") | agree(.instanceType; .labels; "labels")
    | agree([.instanceType, .zone, .capacityType]; .price; "price")
  ' <hosts.csv) || exit 1
}

# The cluster

# Never uses an ambient kubeconfig, which might name another cluster than Joiner's.
kube() {
  if [ -e kubeconfig ]; then
    KUBECONFIG=kubeconfig kubectl "$@"
  elif [ -n "${KUBERNETES_SERVICE_HOST:-}" ]; then
    KUBECONFIG=/dev/null kubectl "$@"
  else
    fail "outside a pod, $PWD/kubeconfig must name the cluster"
  fi
}

# A record that is missing is an error. As an empty one, it would say that every host is gone.
read_record() {
  stored=$(kube get --raw $record_url) ||
    fail "cannot read the ConfigMap kube-system/joiner-hosts, which setup.yaml creates"
}

read_nodes() {
  nodes=$(kube get --raw "/api/v1/nodes${1:+?fieldSelector=metadata.name=$1}")
  nodes=$(printf '%s' "$nodes" | jq -c '.items | map({(.metadata.name): {
    id: .spec.providerID, deleting: (.metadata.deletionTimestamp != null),
    ready: any(.status.conditions[]?; .type == "Ready" and .status == "True")}}) | add // {}')
}

# Applies a filter to the record. The API server refuses the write if another call came between.
update() {
  try=0
  while [ $((try += 1)) -le 50 ]; do
    read_record
    wanted=$(ask '. as $old | ('"$1"') | select(. != $old) | $stored + {data: map_values(tojson)}')
    [ -n "$wanted" ] || return 0
    if answer=$(printf '%s' "$wanted" | kube replace --raw $record_url -f - 2>&1); then
      stored=$wanted
      return 0
    fi
    case $answer in
      *'(Conflict)'*) sleep "0.$((($$ + try * try) % 9 + 1))" ;;
      *) fail "$answer" ;;
    esac
  done
  fail "too many calls are changing the record of hosts"
}

# Joiner deletes the Nodes that it knows of. This is for one that registered without it.
delete_node() {
  read_nodes "$name"
  if holds '$nodes[$name] as $node | .[$name] | $node.id == provider_id and ($node.deleting | not)'; then
    answer=$(kube delete --raw "/api/v1/nodes/$name" 2>&1) ||
      case $answer in *'(NotFound)'*) ;; *) fail "$answer" ;; esac
  fi
}

# The hosts

# This runs on a host, as root. It is a constant, and reads everything else from standard input.
# /var/lib/joiner/claim names the claim that the host was joined for, and only that claim resets it.
on_host='
set -eu
PATH=$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/sbin:/opt/bin
read -r verb claim
stop() { echo "$1" >&2; exit 1; }
is_node() { [ -e /etc/kubernetes/kubelet.conf ] || [ -e /etc/kubernetes/bootstrap-kubelet.conf ]; }
check() {
  command -v kubeadm >/dev/null || stop "kubeadm is not installed"
  ! is_node || stop "it has already joined a cluster"
  [ ! -s /var/lib/joiner/claim ] || stop "/var/lib/joiner/claim names another claim"
}
# With its output in a file, kubeadm outlives a broken connection.
run() {
  kubeadm "$@" >"$1.log" 2>&1 </dev/null 9>&- ||
    stop "kubeadm $1 failed: $(grep -v -e "^To see the stack" -e "^$" "$1.log" | tail -n 4)"
}
reset() { run reset --force; ! is_node || stop "kubeadm reset left the files of the kubelet"; }

[ "$verb" != check ] || { check; exit; }
mkdir -p -m 700 /var/lib/joiner
cd /var/lib/joiner
exec 9>lock
flock -w 100 9 || stop "another call is still at work on it"
touch claim joined ended
case $verb in
join)
  # A slow create must not join the host after a delete has reset it.
  ! grep -qxF -e "$claim" ended || stop "the claim has ended"
  ! grep -qxF -e "$claim" joined || exit 0
  read -r config
  cat >cluster.yaml
  if grep -qxF -e "$claim" claim; then reset; else check; echo "$claim" >claim; sync claim .; fi
  trap "rm -f join.json" EXIT
  printf "%s\n" "$config" >join.json
  run join --config join.json
  echo "$claim" >joined
  ;;
reset)
  grep -qxF -e "$claim" ended || echo "$claim" >>ended
  if grep -qxF -e "$claim" claim; then : >joined; reset; : >claim; fi
  ;;
esac'

# Runs a verb on the host that the filter $2 gives, with $3 as further input. Sets $said.
remote() {
  login=$(ask "$2"' | "\(.user) \(.port) \(.address)"') || exit 1
  read -r user port address <<END
$login
END
  said=$(printf '%s %s\n%s\n' "$1" "$claim" "${3:-}" | ssh -F /dev/null -T -i ssh-key \
    -o IdentitiesOnly=yes -o IdentityAgent=none -o BatchMode=yes -o LogLevel=ERROR \
    -o StrictHostKeyChecking=yes -o UserKnownHostsFile=known_hosts -o GlobalKnownHostsFile=/dev/null \
    -o UpdateHostKeys=no -o ConnectTimeout=10 -o ServerAliveInterval=5 -l "$user" -p "$port" -- "$address" \
    "exec \$([ \"\$(id -u)\" = 0 ] || echo sudo -n) sh -c '$on_host'" 2>&1)
}

# Sets $name to the host that the claim has in the record, if any.
find_claim() { name=$(ask 'lent | select(.claimUID == $in.claimUID).name'); }

# Writes a free host into the record. A host that does not answer is passed over, and stays free.
lend() {
  read_inventory
  read_nodes
  # Each call starts at another host, so that calls at once seldom want the same one. The hosts that
  # have failed come last, and take turns.
  candidates=$(ask '. as $record
    | [free | select([.instanceType, .zone, .capacityType] == ($in | [.instanceType, .zone, .capacityType])).name]
    | (map(select($record[.] == null)) | select(length > 0) | ('$$' % length) as $at | (.[$at:] + .[:$at])[]),
      (map(select($record[.])) | sort_by($record[.].since)[])')
  began=$(ask 'now | floor') problems='' is_leaving=false
  for name in $candidates; do
    holds "now - $began < 45" || fail "found no usable host in time.$problems"
    if holds '$nodes | has($name)'; then
      is_leaving=true
    elif remote check listed; then
      update 'if (.[$name] | is_open | not) or any(lent; .claimUID == $in.claimUID) then . else
        .[$name] = (listed | {name, address, user, port, instanceType, zone, capacityType})
                   + ($in | {clusterID, claimUID, claimName}) + {state: "creating"} end'
      find_claim
      [ -z "$name" ] || return 0
    else
      problems="$problems $name: $said"
    fi
  done
  # Another call for the same claim may have taken the last host.
  read_record
  find_claim
  [ -z "$name" ] || return 0
  [ $is_leaving = false ] || refuse Throttled "the last Node of a free host is still being deleted"
  refuse InsufficientCapacity "no host of this type is free and usable.$problems"
}

# kubeadm writes these into a file that some init systems read with a shell.
kubelet_flags='[
  {name: "node-labels", value: [$in.registerLabels // {} | to_entries[] | "\(.key)=\(.value)"]},
  {name: "register-with-taints", value: [$in.registerTaints[]? | "\(.key)=\(.value // ""):\(.effect)"]}
  | (.value[] | select(test("\\A[\\w./-]+=[\\w.-]*(:\\w+)?\\z") | not)
     | stop("\(.[:80] | tojson) is neither a label nor a taint")),
    (.value |= join(",") | select(.value != ""))]'

join() {
  cluster=$(kube get --raw /api/v1/namespaces/kube-public/configmaps/cluster-info)
  cluster=$(printf '%s' "$cluster" | jq -er .data.kubeconfig)
  token=$(od -An -v -N44 -tu2 /dev/urandom |
    jq -sr 'map(. % 36 | . + if . < 10 then 48 else 87 end) | implode | "\(.[:6]).\(.[6:])"')
  TOKEN=$token jq -n '$ENV.TOKEN | split(".") | {
    apiVersion: "v1", kind: "Secret", type: "bootstrap.kubernetes.io/token",
    metadata: {name: "bootstrap-token-\(.[0])"},
    stringData: {
      "token-id": .[0], "token-secret": .[1], expiration: (now + 900 | todate),
      description: "Made by Joiner for one host", "usage-bootstrap-authentication": "true",
      "auth-extra-groups": "system:bootstrappers:kubeadm:default-node-token"
    }}' | kube create --raw /api/v1/namespaces/kube-system/secrets -f - >/dev/null
  config=$(export TOKEN="$token"; ask '{
    apiVersion: "kubeadm.k8s.io/v1beta4", kind: "JoinConfiguration",
    discovery: {file: {kubeConfigPath: "/var/lib/joiner/cluster.yaml"}, tlsBootstrapToken: $ENV.TOKEN},
    timeouts: {discovery: "30s", kubeletHealthCheck: "40s", tlsBootstrap: "60s"},
    nodeRegistration: {
      name: $name, ignorePreflightErrors: $in.nodeClass.spec.ignorePreflightErrors,
      kubeletExtraArgs: ([{name: "provider-id", value: (.[$name] | provider_id)}] + '"$kubelet_flags"')
    }}')
  remote join '.[$name]' "$config
$cluster" || fail "$name: $said"
}

# Sets $name and $claim from the entry that has every ID in the input.
locate() {
  read_record
  found=$(ask 'if $in.providerID // "ssh://" | startswith("ssh://") | not
    then stop("the provider ID does not start with ssh://") else . end
    | lent | select(($in.providerID // $in.claimUID) and ($in.providerID // provider_id) == provider_id
                    and ($in.claimUID // .claimUID) == .claimUID) | "\(.name) \(.claimUID)"')
  [ -n "$found" ] || refuse NotFound "no host is lent to this claim"
  name=${found% *} claim=${found#* }
}

# Changes the entry of $name, unless it has since been held, freed or lent to another claim.
update_lent() {
  export CLAIM="$claim"
  update 'if any(lent; .name == $name and .claimUID == $ENV.CLAIM) then '"$1"' else . end'
}

# The verbs

case ${1:-} in
info)
  echo '{"name": "ssh", "providerIDPrefix": "ssh://", "idempotent": true,
    "deleteStopsMachine": false, "repairPolicies": [
    {"conditionType": "Ready", "conditionStatus": "False", "tolerationDuration": "10m"},
    {"conditionType": "Ready", "conditionStatus": "Unknown", "tolerationDuration": "10m"}]}'
  exit
  ;;
instance-types | create | get | list | delete) input=$(jq -cs '.[0]') ;;
status | release) ;;
*)
  echo "usage: $0 status | release HOST... (Joiner calls the verbs of the exec protocol)" >&2
  exit 2
  ;;
esac
cd -- "${HOSTS_DIR:-/etc/joiner/secret}" >/dev/null 2>&1 ||
  fail "set HOSTS_DIR to the folder with hosts.csv; ${HOSTS_DIR:-/etc/joiner/secret} is no folder"

case $1 in
instance-types)
  read_inventory
  read_record
  read_nodes
  ask '[free] as $free | $hosts | group_by(.instanceType) | map({
    name: .[0].instanceType, capacity: .[0].capacity, labels: (.[0] | .labels + {"kubernetes.io/arch": .arch}),
    offerings: unique_by([.zone, .capacityType]) | map(. as $it | {zone, price, capacityType, remaining: $free
      | map(select(.instanceType == $it.instanceType and .zone == $it.zone and .capacityType == $it.capacityType)) | length})})'
  ;;
create)
  claim=$(ask "$kubelet_flags"' | $in.claimUID // "" | if test("\\A[A-Za-z0-9-]{1,64}\\z") then .
    else stop("the claim UID is not a UID") end')
  read_record
  find_claim
  if [ -z "$name" ]; then
    holds '$in.nodeClass.spec.ignorePreflightErrors // [] | type == "array" and all(type == "string")' ||
      refuse NodeClassNotReady "spec.ignorePreflightErrors must be a list of names"
    lend
  fi
  if holds '.[$name].state == "creating"'; then
    join
    update_lent '.[$name].state |= if . == "creating" then "running" else . end'
  fi
  ask '[lent | select(.claimUID == $in.claimUID) | instance][0] // stop("the claim has ended")'
  ;;
get)
  locate
  ask '.[$name] | instance'
  ;;
list)
  read_record
  ask '[lent | instance]'
  ;;
delete)
  give_up=${HOSTS_GIVE_UP_SECONDS:-300}
  case $give_up in *[!0-9]*) fail "HOSTS_GIVE_UP_SECONDS must be a number of seconds" ;; esac
  locate
  holds '.[$name].clusterID == $in.clusterID' || refuse NotFound "$name is lent to another cluster ID"
  # The first failure is kept, whatever later calls say.
  update_lent '.[$name] |= (.state = "terminating" | .since //= (now | todate) | .reason //= (
    $in.reason | if IN("NotLaunched", "NotRegistered", "NotInitialized", "Unhealthy") then . else null end))'
  locate
  if remote reset '.[$name]'; then
    delete_node
    # The fault may as well be the cluster's, which would take every host out of use in turn.
    update_lent 'if .[$name].reason then .[$name].state = "failed" else del(.[$name]) end'
  else
    # The claim of a dead host must end some time. The host stays in the record, and is not lent.
    read_nodes "$name"
    ! holds '$nodes[$name].ready' || fail "cannot reset $name, whose Node is Ready: $said"
    holds 'now - (.[$name].since | fromdate) >= '"$give_up" ||
      fail "cannot reset $name, and will give up after $give_up seconds: $said"
    delete_node
    update_lent '.[$name] |= (.state = "held" | .reason |= ([. // empty, "NotReset"] | join(", ")))'
  fi
  echo '{}'
  ;;
status)
  read_inventory
  read_record
  read_nodes
  for name in $(ask '[$hosts[].name] + (keys - [$hosts[].name]) | .[]'); do
    state=$(ask '.[$name] as $entry | if $entry.state == "held" then "held: \($entry.reason)"
      elif $entry | is_open | not then "\($entry.state) for \($entry.claimName)"
      elif $nodes[$name] then "in use: a Node has its name"
      elif $entry then "failed: \($entry.reason)" else "free" end')
    case $state in free | failed:*) ! holds 'any(listed; true)' || remote check listed || state="unusable: $said" ;; esac
    clean "$(printf '%-16s %-16s %s' "$name" "$(ask '(.[$name] // listed).instanceType')" "$state")"
  done
  ;;
release)
  shift
  [ $# -gt 0 ] || fail "usage: $0 release HOST..."
  read_inventory
  for name in "$@"; do
    read_record
    if holds '.[$name].state == "failed"'; then
      update 'if .[$name].state == "failed" then del(.[$name]) else . end'
      echo "released $name"
      continue
    fi
    claim=$(ask '.[$name] | select(.state == "held").claimUID')
    [ -n "$claim" ] || fail "$name is not held, and has not failed"
    # A host that has been taken off the list is only forgotten.
    if holds 'any(listed; true)'; then
      remote reset listed || fail "$name stays held, because it cannot be reset: $said"
    fi
    delete_node
    export CLAIM="$claim"
    update 'if .[$name].claimUID == $ENV.CLAIM then del(.[$name]) else . end'
    echo "released $name"
  done
  ;;
esac
