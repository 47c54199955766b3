#!/bin/bash
# Runs Ray on this host, for Shardwell. Every command can be repeated, and `stop` ends only what
# this script started. Until then a Ray that ends is started again, so a host that the head has
# given up rejoins by itself. The script needs no other file, so hosts.sh can send it over ssh.
set -euo pipefail

usage() {
  cat >&2 <<'END'
usage: node.sh head [--ip IP] [--port PORT] [-- RAY_START_OPTION...]   prints the head's IP:PORT
       node.sh join HEAD[:PORT] [--ip IP] [-- RAY_START_OPTION...]
       node.sh wait               blocks until Ray is stopped, for a container or a service
       node.sh stop               a head keeps its state, and its nodes wait for it to return
       node.sh reset              stops, and removes that state
       node.sh token              prints Ray's token, making one if there is none
       node.sh install WHEEL[EXTRAS]    into ~/.shardwell/venv, which the other commands prefer
       node.sh shardwell ARGUMENT...    runs that installation's command

Ray's token is RAY_AUTH_TOKEN, or in the file RAY_AUTH_TOKEN_PATH, or in ~/.ray/auth_token.
SHARDWELL_BIN is a folder with `ray` and `shardwell`. SHARDWELL_RUN_DIR holds Ray's files and logs.
END
  exit 2
}

venv=$HOME/.shardwell/venv
run_dir=${SHARDWELL_RUN_DIR:-/tmp/shardwell-ray-$UID} # short: Ray's sockets go below it
token_file=${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token}
PATH=${SHARDWELL_BIN:-$venv/bin}:$PATH
ip="" port=6379 ray_options=()

# Runs `ray` again whenever it ends, unless it has never started. SIGTERM stops it in good order,
# and SIGUSR1 at once. Its arguments are this host's address, the head's (empty on the head), the
# run folder, and those of `ray`.
keep_ray='
import contextlib, ctypes, os, signal, socket, sys, time

ip, head, folder = (sys.argv.pop(1) for _ in range(3))

def run_ray():
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # It then dies with its parent.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    from ray._private import node, services
    from ray.scripts.scripts import main

    # Even with --node-ip-address, Ray and its agents would look for the address by opening a
    # socket toward a public DNS server.
    services.node_ip_address_from_perspective = lambda *_: ip
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    chosen = {"RAY_gcs_storage", "RAY_REDIS_ADDRESS"} & set(os.environ)
    if not head and not chosen and hasattr(node.Node, "_is_rocksdb_gcs"):
        os.environ.update(RAY_gcs_storage="rocksdb", RAY_gcs_storage_path=folder + "/gcs")
    main()
    sys.exit()

def kill_the_rest():
    # The agents of a node that has lost its head outlive it. All of this session was started here.
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if pid != os.getpid() and os.getsid(pid) == os.getpid():
                os.kill(pid, signal.SIGKILL)

def kill(*_):
    kill_the_rest()
    os._exit(0)

def stop(*_):
    with contextlib.suppress(ChildProcessError):
        if child and not os.waitpid(child, os.WNOHANG)[0]:
            os.kill(child, signal.SIGTERM)
            os.waitpid(child, 0)
    kill()

def head_answers():
    host, _, port = head.rpartition(":")
    with contextlib.suppress(OSError), socket.create_connection((host, port), 3):
        return True

child, pause = 0, 1
signal.signal(signal.SIGTERM, stop)
signal.signal(signal.SIGUSR1, kill)
while True:
    began = time.monotonic()
    child = os.fork() or run_ray()
    os.waitpid(child, 0)
    kill_the_rest()
    if not os.path.exists(folder + "/started"):
        sys.exit(1)
    print("node.sh: Ray has ended, and will start again")
    pause = 1 if time.monotonic() - began > 30 else min(2 * pause, 30)
    time.sleep(pause)
    while head and not head_answers():
        time.sleep(1)'

die() {
  echo "node.sh on $HOSTNAME: $*" >&2
  exit 1
}

require() {
  command -v "$1" >/dev/null || die "$1 is not installed; use 'node.sh install' or SHARDWELL_BIN"
}

parse() {
  while [ $# -gt 0 ]; do
    case $1 in
      --ip) ip=${2:?--ip needs an address} ;;
      --port) port=${2:?--port needs a number} ;;
      --) ray_options=("${@:2}") && return ;;
      *) usage ;;
    esac
    shift 2
  done
}

# Takes turns with other runs of this script.
enter() {
  [ -e "$run_dir" ] || (umask 077 && mkdir -p "$run_dir")
  if [ -L "$run_dir" ] || [ ! -O "$run_dir" ]; then
    die "$run_dir is not this user's folder; set SHARDWELL_RUN_DIR"
  fi
  exec 8>"$run_dir/turn"
  flock 8
}

# `ray start --block` holds the lock for as long as it lives, so its recorded id is never stale.
running() {
  ! flock --nonblock --shared "$run_dir/lock" true
}

has_token() {
  [ -n "${RAY_AUTH_TOKEN:-}" ] || [ -s "$token_file" ]
}

make_token() {
  has_token && return
  (
    umask 077
    mkdir -p "$(dirname "$token_file")"
    od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$token_file"
  )
}

token_digest() {
  printf %s "${RAY_AUTH_TOKEN:-$(cat "$token_file")}" | sha256sum
}

answers() {
  # shellcheck disable=SC2016 # the inner shell expands them
  timeout 5 bash -c ': <"/dev/tcp/$0/$1"' "${1%:*}" "${1##*:}" 2>/dev/null
}

ray_python() {
  local python
  python=$(dirname "$(command -v ray)")/python
  [ -x "$python" ] || python=python3
  echo "$python"
}

accepts_token() (
  ray_environment
  timeout 60 "$(ray_python)" -c \
    'import sys, ray; ray._raylet.GcsClient(address=sys.argv[1])' "$1" >/dev/null 2>&1
)

# Says whether this host still waits for a head that has been replaced. The argument is the head
# that it is to have now, or empty if it is to be the head itself.
has_lost_its_head() {
  local old
  old=$(cat "$run_dir/head" 2>/dev/null) && [ -n "$old" ] || return 1
  if [ "$old" = "$1" ]; then
    [ "$(cat "$run_dir/token-digest")" != "$(token_digest)" ] && accepts_token "$1"
  else
    answers "$old" || return 0
    return 1
  fi
}

own_ip() {
  local found=""
  if [ $# -gt 0 ] && command -v ip >/dev/null; then
    found=$(ip -o route get "$1" 2>/dev/null | sed -n 's/.* src \([^ ]*\).*/\1/p') || true
  fi
  [ -n "$found" ] || read -r found _ < <(hostname -I) || true
  [ -n "$found" ] || die "cannot tell this host's address; give --ip"
  echo "$found"
}

ray_environment() {
  [ -n "${RAY_AUTH_TOKEN:-}" ] || export RAY_AUTH_TOKEN_PATH=$token_file
  export RAY_AUTH_MODE=token PYTHONUNBUFFERED=1
  # A head asks cloud metadata services where it runs unless its home has this file.
  echo '{}' >"$run_dir/ray_bootstrap_config.yaml"
  export SHARDWELL_REAL_HOME=$HOME PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}
  export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache} HOME=$run_dir
  export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
  # Shards get their fair share of the CPU, and keep to a memory budget of their own.
  export RAY_worker_niceness=0 RAY_memory_monitor_refresh_ms=0
  # A silent host is given up after five checks, each of which waits three seconds.
  export RAY_health_check_period_ms=${RAY_health_check_period_ms:-1000}
  export RAY_health_check_timeout_ms=${RAY_health_check_timeout_ms:-3000}
  # A host that has been given up learns of it this soon after it is back.
  export RAY_raylet_liveness_self_check_interval_ms=${RAY_raylet_liveness_self_check_interval_ms:-2000}
  # The nodes wait this long for a head that restarts, as `shardwell up` does.
  export RAY_gcs_rpc_server_reconnect_timeout_s=${RAY_gcs_rpc_server_reconnect_timeout_s:-300}
}

# start HEAD RAY_START_OPTION...: HEAD is empty on the head itself.
start() {
  local head=$1 options=("${@:2}" --node-ip-address "$ip" "${ray_options[@]}")
  if running && has_lost_its_head "$head"; then
    stop 2 # A node that ends in good order would wait for its head.
  fi
  if running; then
    [ "$(cat "$run_dir/options")" = "${options[*]}" ] ||
      die "Ray already runs here with other options; run 'node.sh stop' first"
    return
  fi
  require ray
  # A head's stored state is of use only to the same head.
  [ "$(cat "$run_dir/options" 2>/dev/null)" = "${options[*]}" ] || forget
  echo "${options[*]}" >"$run_dir/options"
  echo "$head" >"$run_dir/head"
  token_digest >"$run_dir/token-digest"
  rm -f "$run_dir/started"
  : >"$run_dir/ray.log"
  (
    ray_environment
    cd /
    exec setsid flock --no-fork "$run_dir/lock" "$(ray_python)" -c "$keep_ray" \
      "$ip" "$head" "$run_dir" \
      start --block --temp-dir "$run_dir" --object-store-memory 100000000 "${options[@]}"
  ) </dev/null >>"$run_dir/ray.log" 2>&1 8>&- &
  local pid=$! deadline=$((SECONDS + 120))
  echo "$pid" >"$run_dir/pid"
  until grep -q -e "Ray runtime started" "$run_dir/ray.log"; do
    if ! kill -0 "$pid" 2>/dev/null || [ "$SECONDS" -gt "$deadline" ]; then
      stop
      tail -n 15 "$run_dir/ray.log" >&2
      [ ! -d "$run_dir/gcs" ] || echo "'node.sh reset' removes the head's stored state" >&2
      die "Ray did not start; its log is $run_dir/ray.log"
    fi
    sleep 0.1
  done
  : >"$run_dir/started"
}

# stop [SECONDS]: Ray is killed if it has not ended after so long.
stop() {
  local signal
  for signal in TERM USR1 KILL; do
    running || return 0
    kill -s "$signal" "$(cat "$run_dir/pid")"
    flock --shared --timeout "${1:-30}" "$run_dir/lock" true || true
  done
}

forget() {
  rm -rf "$run_dir/gcs"
}

head_node() {
  parse "$@"
  [ -n "$ip" ] || ip=$(own_ip)
  make_token
  start "" --head --port "$port" --include-dashboard false
  echo "$ip:$port"
}

join_node() {
  [ $# -gt 0 ] || usage
  local head=$1 deadline=$((SECONDS + ${SHARDWELL_JOIN_SECONDS:-30}))
  [[ $head == *:* ]] || head=$head:$port
  parse "${@:2}"
  has_token || die "Ray's token is missing: copy ~/.ray/auth_token from the head"
  until answers "$head"; do
    [ "$SECONDS" -lt "$deadline" ] || die "no Ray head answers at $head"
    sleep 1
  done
  [ -n "$ip" ] || ip=$(own_ip "${head%:*}")
  start "$head" --address "$head"
}

install_wheel() {
  [ $# -eq 1 ] || usage
  local wheel=${1%%\[*} wanted
  wanted="$(sha256sum <"$wheel") ${1#"$wheel"}"
  [ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ] || return 0
  ! running || die "Ray runs from the installed version; run 'node.sh stop' first"
  forget # Another version of Ray may not read it.
  [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
  export PIP_DISABLE_PIP_VERSION_CHECK=1
  "$venv/bin/pip" install --quiet "$1"
  "$venv/bin/pip" install --quiet --force-reinstall --no-deps "$wheel" # the version may be the same
  echo "$wanted" >"$venv/installed"
}

main() {
  case ${1:-} in
    head) enter; head_node "${@:2}" ;;
    join) enter; join_node "${@:2}" ;;
    stop) enter; stop ;;
    reset) enter; stop; forget ;;
    install) enter; install_wheel "${@:2}" ;;
    token) make_token; printf '%s\n' "${RAY_AUTH_TOKEN:-$(cat "$token_file")}" ;;
    shardwell) require shardwell; exec "$@" ;;
    wait)
      trap 'stop; exit' TERM INT
      flock --shared "$run_dir/lock" true &
      wait $!
      die "Ray has ended; its log is $run_dir/ray.log"
      ;;
    *) usage ;;
  esac
}

main "$@" </dev/null
