#!/usr/bin/env bash
# Puts chromium and promtool into bin under Ferry's cache, unless they are on
# PATH. It unpacks Debian's packages there and installs nothing, so it needs no root.
set -euo pipefail

cache=${FERRY_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ferry}
mkdir -p "$cache/bin"
cache=$(cd "$cache" && pwd)
root=$cache/debian

have() { command -v "$1" >/dev/null || [[ -x $cache/bin/$1 ]]; }
have chromium && have promtool && exit
if ! command -v apt-get >/dev/null; then
	echo "tools.sh: this needs Debian's apt-get; elsewhere put chromium and promtool on PATH" >&2
	exit 1
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/archives/partial"
apt() {
	apt-get -qq -o "Dir::State::lists=$work/lists" -o "Dir::Cache=$work" -o "Dir::Cache::archives=$work/archives" \
		-o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)" -o Acquire::Retries=3 "$@"
}
apt update

if ! have promtool; then
	(cd "$work" && apt download prometheus)
	dpkg-deb --fsys-tarfile "$work"/prometheus_*.deb | tar -x -C "$work" ./usr/bin/promtool
	mv "$work/usr/bin/promtool" "$cache/bin/"
fi

if ! have chromium; then
	apt install --yes --download-only --no-install-recommends chromium fonts-dejavu-core # and the libraries that this machine lacks
	for package in "$work"/archives/*.deb; do
		dpkg-deb --extract "$package" "$root"
	done
	cat >"$root/fonts.conf" <<-END
		<fontconfig><dir>$root/usr/share/fonts</dir><dir>/usr/share/fonts</dir><cachedir>$root/font-cache</cachedir>
		<match><edit name="family" mode="append_last"><string>DejaVu Sans</string></edit></match></fontconfig>
	END
	libraries=lib/$(uname -m)-linux-gnu
	cat >"$work/chromium" <<-END
		#!/bin/sh
		export LD_LIBRARY_PATH="$root/usr/$libraries:$root/$libraries:$root/usr/$libraries/pulseaudio" FONTCONFIG_FILE="$root/fonts.conf"
		exec "$root/usr/lib/chromium/chromium" "\$@"
	END
	install -m 755 "$work/chromium" "$cache/bin/"
fi
