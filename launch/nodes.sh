# shellcheck shell=bash
# Sourced by launch/cluster and launch/node-agent: the nodes of a host file, and how to reach and equip them.

# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# on_node HOST COMMAND runs it in the home folder there.
on_node() {
  local ssh
  read -ra ssh <<<"${PPTRAIN_SSH:-ssh}"
  "${ssh[@]}" -o BatchMode=yes -o ConnectTimeout=15 -o StrictHostKeyChecking=accept-new "$1" "cd && $2"
}

# Sets the arrays `hosts` and `slots`.
read_host_file() {
  local line number=0 pattern='^[[:space:]]*([[:alnum:]_][[:alnum:]_.@-]*)([[:space:]]+slots[[:space:]]*=[[:space:]]*([1-9][0-9]*))?[[:space:]]*$'
  [[ -r $1 && ! -d $1 ]] || die "cannot read the host file $1"
  hosts=() slots=()
  while IFS= read -r line || [[ -n $line ]]; do
    ((++number))
    line=${line#$'\xef\xbb\xbf'}
    line=${line%%#*}
    [[ $line == *[![:space:]]* ]] || continue
    [[ $line =~ $pattern ]] || die "$1, line $number: write \`HOST\`, \`USER@HOST\` or \`HOST slots=N\`"
    [[ " ${hosts[*]} " != *" ${BASH_REMATCH[1]} "* ]] || die "$1, line $number: ${BASH_REMATCH[1]} stands twice. Use slots=N"
    hosts+=("${BASH_REMATCH[1]}") slots+=("${BASH_REMATCH[3]}")
  done <"$1"
  ((${#hosts[@]} >= 2)) || die "$1 names fewer than two nodes. For this machine alone, use launch/run"
}

# Sets the array `addresses` to the two ends of each ssh connection, which are known to work.
find_addresses() {
  local node connection own other
  addresses=()
  for ((node = 1; node < ${#hosts[@]}; ++node)); do
    # shellcheck disable=SC2016  # for the node's shell
    connection=$(on_node "${hosts[node]}" 'echo "$SSH_CONNECTION"' </dev/null | tail -n 1) ||
      die "cannot log in to ${hosts[node]}. Make \`${PPTRAIN_SSH:-ssh} ${hosts[node]}\` work here without a password"
    read -r own _ other _ <<<"$connection"
    [[ $other != *:* ]] || die "ssh reaches ${hosts[node]} by IPv6, and Open MPI needs IPv4. Give its IPv4 address"
    [[ $own != "$other" ]] || die "${hosts[node]} is this machine. Put it first in the host file"
    addresses[0]=$own addresses[node]=$other
  done
}

# MPI and NCCL use any port, so this tries one that nobody listens on. A refusal shows that packets get through.
check_reach() {
  local from probe failed
  # shellcheck disable=SC2016
  probe='for to; do LC_ALL=C timeout 10 bash -c ": </dev/tcp/$to/61987 && echo refused" 2>&1 | grep -q refused || echo "$to"; done'
  for from in "${!hosts[@]}"; do
    if ((from == 0)); then
      failed=$(bash -s "${addresses[@]}" <<<"$probe")
    else
      failed=$(on_node "${hosts[from]}" "bash -s ${addresses[*]}" <<<"$probe")
    fi
    [[ -z $failed ]] || die "${hosts[from]} cannot reach ${failed//$'\n'/, }. Allow all TCP ports between the nodes, and use their private addresses"
  done
}

# equip_node HOST BUNDLE
equip_node() {
  local to=$PPTRAIN_NODE_BUNDLE
  if ! on_node "$1" "test -d $to" </dev/null; then
    echo "Copying pptrain to $1" >&2
    tar -C "$2" -cf - . | gzip -1 |
      on_node "$1" "rm -rf $to.partial && mkdir -p $to.partial && tar -C $to.partial -xzf - && mv -T $to.partial $to" ||
      die "cannot copy pptrain to $1. Check the free space in its home folder"
  fi
  on_node "$1" "$to/bin/pptrain --help >/dev/null" </dev/null ||
    die "pptrain does not start on $1. Make the bundle on the node with the oldest Linux"
}

# Keeps MPI and NCCL off the node's other interfaces, such as Docker's bridge, on which they can hang.
use_interface_of() {
  local interface
  has ip || die "$(hostname) lacks the program ip. Install iproute2"
  interface=$(ip -o -4 address show to "$1" | awk '{print $2; exit}')
  [[ -n $interface ]] || die "$1 is no address of $(hostname), so the nodes are behind NAT. Use their private addresses"
  export PPTRAIN_INTERFACE=$interface OMPI_MCA_oob_tcp_if_include=$interface
  export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-=$interface}
}
