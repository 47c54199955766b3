#!/bin/bash
# Brings a cluster up or down on a list of hosts, over ssh. Repeating `up` joins the hosts that
# are missing, such as one that was lost, and leaves the rest alone. If the head is gone for good,
# `up` with another host first resumes a cluster that has replicas.
set -euo pipefail

usage() {
  cat >&2 <<'END'
usage: hosts.sh up HOSTS STATE_DIR [--wheel FILE[EXTRAS]] [SHARDWELL_UP_OPTION...]
       hosts.sh down HOSTS STATE_DIR [SHARDWELL_DOWN_OPTION...]

HOSTS has a line "SSH_TARGET [IP]" for each host, the head first; "#" starts a comment.
STATE_DIR, and any path among the options, is an absolute path on the hosts. With --replicas 2 or 3
each host has its own folder there; otherwise they should share it.
SHARDWELL_TOKEN and SHARDWELL_READ_TOKEN, if set, become the cluster's tokens.
--wheel installs that local file on each host. Without it, Shardwell must be on their PATH or in
the folder SHARDWELL_BIN. SHARDWELL_SSH replaces the command "ssh -o BatchMode=yes".
END
  exit 2
}

script=$(dirname "$0")/node.sh
read -r -a ssh <<<"${SHARDWELL_SSH:-ssh -o BatchMode=yes -o ConnectTimeout=10}"
targets=() ips=() token=""

die() {
  echo "hosts.sh: $*" >&2
  exit 1
}

read_hosts() {
  local line target ip rest
  [ -r "$1" ] || die "cannot read $1"
  while IFS= read -r line || [ -n "$line" ]; do
    line=${line%$'\r'}
    read -r target ip rest <<<"${line%%#*}"
    [ -n "$target" ] || continue
    [[ -z $rest && $target != -* ]] || die "$1: expected 'SSH_TARGET [IP]', not '$line'"
    [[ " ${targets[*]} " != *" $target "* ]] || die "$1 lists $target twice"
    targets+=("$target")
    ips+=("$ip")
  done <"$1"
  [ ${#targets[@]} -gt 0 ] || die "$1 lists no host"
}

# node INDEX ARGUMENT...: runs node.sh there. The tokens travel on standard input, where no list
# of processes shows them.
node() {
  local name
  {
    for name in SHARDWELL_TOKEN SHARDWELL_READ_TOKEN; do
      [[ $2 != shardwell || -z ${!name:-} ]] || printf 'export %s=%q\n' "$name" "${!name}"
    done
    [ -z "$token" ] || printf 'export RAY_AUTH_TOKEN=%q\n' "$token"
    [ -z "${SHARDWELL_BIN:-}" ] || printf 'export SHARDWELL_BIN=%q\n' "$SHARDWELL_BIN"
    printf 'set --'
    printf ' %q' "${@:2}"
    printf '\n%s\n' "$(cat "$script")"
  } | "${ssh[@]}" "${targets[$1]}" bash -s
}

# on_nodes FUNCTION ARGUMENT...: runs it for every host but the head, all at once.
on_nodes() {
  local index pids=() failed=()
  for ((index = 1; index < ${#targets[@]}; index++)); do
    "$1" "$index" "${@:2}" &
    pids[index]=$!
  done
  for index in "${!pids[@]}"; do
    wait "${pids[index]}" || failed+=("${targets[index]}")
  done
  [ ${#failed[@]} -eq 0 ] || { echo "hosts.sh: failed on ${failed[*]}" >&2 && return 1; }
}

join_head() {
  node "$1" join "$2" ${ips[$1]:+--ip "${ips[$1]}"}
}

# One host after another, since they may share a home folder.
install_wheel() {
  local file=${1%%\[*} index remote
  [ -r "$file" ] || die "cannot read $file"
  remote=.shardwell/$(basename "$file")
  for index in "${!targets[@]}"; do
    "${ssh[@]}" "${targets[index]}" "cd && mkdir -p .shardwell && cat >$(printf %q "$remote")" <"$file"
    node "$index" install "$remote${1#"$file"}"
  done
}

# A cluster that is up holds this lock, whether or not it answers.
is_up() {
  local code=0 lock
  lock=$(printf %q "$1/up.lock")
  "${ssh[@]}" "${targets[0]}" "test -e $lock && ! flock -ns $lock true" </dev/null || code=$?
  [ "$code" -le 1 ] || die "cannot reach ${targets[0]}"
  return "$code"
}

up() {
  local state_dir=$1 head
  shift
  if [ "${1:-}" = --wheel ]; then
    install_wheel "${2:?--wheel needs a file}"
    shift 2
  fi
  token=$(node 0 token | tail -n 1)
  head=$(node 0 head ${ips[0]:+--ip "${ips[0]}"} | tail -n 1)
  on_nodes join_head "$head"
  if is_up "$state_dir"; then
    echo "hosts.sh: the cluster is already up; 'shardwell scale' changes its size" >&2
  else
    node 0 shardwell up --state-dir "$state_dir" --ray-address "$head" --nodes ${#targets[@]} "$@"
  fi
}

down() {
  local status=0
  if is_up "$1"; then
    node 0 shardwell down --state-dir "$@" # if saving fails, Ray stays
  fi
  on_nodes node reset || status=1
  node 0 reset
  return "$status"
}

[[ $# -ge 3 && ($1 == up || $1 == down) ]] || usage
[[ $3 == /* ]] || die "STATE_DIR must be an absolute path, not $3"
read_hosts "$2"
"$1" "${@:3}"
