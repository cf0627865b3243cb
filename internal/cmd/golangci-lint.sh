#!/bin/sh
# Prints the path of golangci-lint at the version in $1. Unless PATH or
# GOPATH/bin has that version, it is built into the cache first.
set -eu
version=$1

case $(uname) in
Darwin) user_cache=$HOME/Library/Caches ;;
*) user_cache=${XDG_CACHE_HOME:-$HOME/.cache} ;;
esac
dir=${FERRY_CACHE:-$user_cache/ferry}/golangci-lint-$version

for lint in "$(command -v golangci-lint || true)" "$(go env GOPATH)/bin/golangci-lint" "$dir/golangci-lint"; do
	found=$("$lint" version --short 2>/dev/null || true)
	if [ "${found#v}" = "$version" ]; then
		echo "$lint"
		exit
	fi
done

echo "building golangci-lint $version into $dir (once)" >&2
mkdir -p "$dir"
GOFLAGS=-gcflags=all=-dwarf=false GOBIN=$(cd "$dir" && pwd) go install -ldflags=-w "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$version"
echo "$dir/golangci-lint"
