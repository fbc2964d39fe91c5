#!/bin/sh
# Fetches what a manager needs from Google, as its VM's service account.
#   install         installs the package that /etc/spotrunner/package names
#   tokens          reads the secrets that /etc/spotrunner/secrets names into the service's environment
#   run ARGUMENTS   runs spotrunner with those tokens, as in `spotrunner-boot run doctor`
set -eu
tokens=/run/spotrunner-tokens

fail() {
    echo "spotrunner-boot: $*" >&2
    exit 1
}

download() {
    curl --silent --show-error --fail --connect-timeout 10 "$@"
}

# The text value of a field of the JSON on standard input.
field() {
    tr -d '\n' | sed -n "s/.*\"$1\" *: *\"\([^\"]*\)\".*/\1/p"
}

# The access token goes through a pipe, since any user can read a command line.
download_from_google() {
    access=$(download --max-time 10 --noproxy '*' --header 'Metadata-Flavor: Google' \
        "http://${GCE_METADATA_HOST:-169.254.169.254}/computeMetadata/v1/instance/service-accounts/default/token") || return
    echo "Authorization: Bearer $(echo "$access" | field access_token)" | download --header @- "$@"
}

install_package() {
    read -r url sha256 </etc/spotrunner/package
    package=$(mktemp --suffix .deb)
    trap 'rm -f "$package"' EXIT
    case $url in
    gs://*) download_from_google --max-time 300 --output "$package" "${STORAGE_EMULATOR_HOST:-https://storage.googleapis.com}/${url#gs://}" ;;
    *) download --max-time 300 --location --globoff --output "$package" "$url" ;;
    esac || fail "cannot download $url"
    echo "$sha256  $package" | sha256sum --check --status || fail "the SHA-256 of $url is not $sha256"
    dpkg --install "$package"
}

read_tokens() {
    umask 077
    api=${CLOUDSDK_API_ENDPOINT_OVERRIDES_SECRETMANAGER:-https://secretmanager.googleapis.com/}
    while read -r variable secret; do
        if ! answer=$(download_from_google --max-time 20 "${api}v1/$secret/versions/latest:access"); then
            # An outage of Secret Manager must not keep a restarted manager from its jobs.
            [ -e $tokens ] || fail "cannot read $secret. It needs a version, and this VM's account roles/secretmanager.secretAccessor on it"
            echo "spotrunner-boot: cannot read $secret, so the tokens of the last start stay" >&2
            return
        fi
        # A token is often saved with a line end, or by an editor that adds a byte order mark.
        token=$(echo "$answer" | field data | base64 --decode | LC_ALL=C tr -d '\357\273\277[:space:]')
        case $token in
        '' | *[!A-Za-z0-9._-]*) fail "$secret must hold the runner token and nothing else; add a new version" ;;
        esac
        echo "$variable=$token"
    done </etc/spotrunner/secrets >$tokens.draft
    mv $tokens.draft $tokens
}

case ${1:-} in
install) install_package ;;
tokens) read_tokens ;;
run)
    shift
    set -a
    # shellcheck source=/dev/null
    . $tokens
    exec spotrunner "$@"
    ;;
*) fail "give install, tokens, or run and spotrunner's arguments" ;;
esac
