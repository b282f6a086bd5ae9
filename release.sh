#!/usr/bin/env bash
# Checks, builds, tries, tags and uploads a release. twine's own settings say where to.
set -euo pipefail
cd "$(dirname "$0")"

usage="Usage: ./release.sh VERSION [--dry-run]"
refuse() { echo "release.sh: $*" >&2; exit 2; }

version="" dry_run=false
for argument; do
  case $argument in
    --dry-run) dry_run=true ;;
    -h | --help) echo "$usage"; exit ;;
    -*) refuse "unknown option $argument. $usage" ;;
    *) [[ -z $version ]] || refuse "$usage"; version=$argument ;;
  esac
done

number='(0|[1-9][0-9]*)'
[[ $version =~ ^$number\.$number\.$number((a|b|rc)$number)?$ ]] ||
  refuse "the version must be like 1.2.3 or 1.2.3rc1; got \"$version\". $usage"
tag=v$version commit=$(git rev-parse HEAD)
require_clean() {
  [[ -z $(git status --porcelain) && $(git rev-parse HEAD) == "$commit" ]] ||
    refuse "the tree has changes. Commit or remove them:"$'\n'"$(git status --short)"
}
require_clean
! git rev-parse --quiet --verify "refs/tags/$tag" >/dev/null || refuse "the tag $tag exists."
$dry_run || git var GIT_COMMITTER_IDENT >/dev/null || refuse "git does not know who would tag."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tools=$(realpath -m "${VENV:-.venv}")/bin

echo "== Checking"
.ci/run

echo "== Building $version"
mkdir "$work/source"
git archive "$commit" | tar -x -C "$work/source"
sed "s/^__version__ = .*/__version__ = \"$version\"/" cerebro/__init__.py \
  >"$work/source/cerebro/__init__.py"
"$tools/python" -m build --quiet --outdir "$work/dist" "$work/source"
"$tools/python" -m twine check --strict "$work"/dist/*

echo "== Running a search from the wheel, in a new environment"
"$tools/python" -m venv "$work/venv"
"$work/venv/bin/python" -m pip install --quiet --constraint constraints.txt "$(echo "$work"/dist/*.whl)[keras]"
cp -r "$work/source/examples/job" "$work/job"
(
  cd "$work/job"
  [[ $("$work/venv/bin/cerebro" --version) == "$version" ]] || refuse "the wheel has another version."
  "$work/venv/bin/python" make_data.py
  "$work/venv/bin/cerebro" run job.toml
)

mkdir -p dist
cp "$work"/dist/* dist/
files=("dist/cerebro_hopper-$version.tar.gz" dist/cerebro_hopper-"$version"-*.whl)
if $dry_run; then
  echo "== Built ${files[*]}. Nothing was tagged or uploaded."
  exit
fi

echo "== Tagging and uploading"
require_clean
cp "$work/source/cerebro/__init__.py" cerebro/__init__.py
git diff --quiet || git commit --quiet --all --message "Release $version"
git tag --annotate "$tag" --message "Release $version"
"$tools/python" -m twine upload "${files[@]}" || {
  echo "release.sh: $tag is tagged, but not uploaded. Try again: twine upload ${files[*]}" >&2
  exit 1
}
echo "== Released $version. Now run: git push --follow-tags"
