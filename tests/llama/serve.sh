#!/bin/sh
# serve.sh FOLDER COMMAND...: run COMMAND while a real llama-server on loopback serves
# SmolLM2-135M-Instruct at 4 bits. The command finds its address in LLAMA_URL, and a home
# that lasts between runs in LLAMA_HOME.
set -eu
mkdir -p "$1"
folder=$(cd "$1" && pwd)
shift
bin=$folder/programs/bin
python=$(dirname "$0")/../../.venv/bin/python
server=
trap '[ -z "$server" ] || kill "$server"' EXIT

free_port() {
    "$python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

await() {
    curl --silent --fail --retry 60 --retry-delay 1 --retry-all-errors --output /dev/null "$1"
}

if [ ! -x "$bin/llama-server" ]; then
    command -v micromamba >/dev/null || { echo "This needs micromamba on the PATH." >&2; exit 1; }
    micromamba create --yes --quiet --prefix "$folder/programs" --channel conda-forge \
        'llama.cpp=*=cpu*' 'ollama=*=cpu*'
fi

if [ ! -f "$folder/q4.gguf" ]; then
    # Ollama is here only to convert the weights to GGUF.
    "$python" -c 'import shutil, sys
from voirdire.engine.models.local.checkpoint import Checkpoint
source = Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").ensure_weights(lambda _: None, "")
shutil.copytree(source, sys.argv[1], dirs_exist_ok=True)' "$folder/weights"
    echo "FROM ./weights" >"$folder/Modelfile"
    export OLLAMA_HOST="127.0.0.1:$(free_port)" OLLAMA_NO_CLOUD=1 OLLAMA_MODELS="$folder/ollama"
    HOME=$folder "$bin/ollama" serve >"$folder/ollama.log" 2>&1 &
    server=$!
    await "http://$OLLAMA_HOST"
    "$bin/ollama" create instruct --file "$folder/Modelfile" 2>>"$folder/ollama.log"
    full=$("$bin/ollama" show --modelfile instruct | sed -n 's/^FROM //p')
    kill "$server"
    server=
    "$bin/llama-quantize" "$full" "$folder/draft.gguf" Q4_K_M >"$folder/quantize.log" 2>&1
    mv "$folder/draft.gguf" "$folder/q4.gguf"
fi

port=$(free_port)
# Ollama's conversion leaves out the model's own rule for splitting text.
"$bin/llama-server" --model "$folder/q4.gguf" --host 127.0.0.1 --port "$port" --ctx-size 4096 --threads 2 \
    --override-kv tokenizer.ggml.pre=str:smollm >"$folder/server.log" 2>&1 &
server=$!
export LLAMA_HOME="$folder/home" LLAMA_URL="http://127.0.0.1:$port"
await "$LLAMA_URL/health"
"$@"
