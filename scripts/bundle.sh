#!/usr/bin/env bash
# Gathers a finished build into build/gpu-bundle. Run it as ./dev gpu-bundle.
set -euo pipefail
cd "$(dirname "$0")/.."

bundle=build/gpu-bundle
limit_mib=40
rm -rf "$bundle"
mkdir -p "$bundle"/{bin,lib}

cp -r build/bin/* "$bundle/bin"
rm "$bundle/bin/sixth_gpu_test" # It is large, and runs only on the fake driver.
find build/lib -name '*.so*' -exec cp -P {} "$bundle/lib" \;
# The C and C++ runtimes, OpenSSL 3, the driver and NCCL are the GPU machine's own.
find build/bin build/lib -type f -exec ldd {} + |
  awk '$2 == "=>" && $3 ~ /^\// { print $3 }' | sort -u |
  grep -Ev '/(libgpumemd|libc|libm|libdl|librt|libpthread|libstdc\+\+|libgcc_s|libgomp|libssl|libcrypto)\.so' |
  xargs cp -L -t "$bundle/lib"
for file in "$bundle"/bin/* "$bundle"/lib/*; do
  [[ -f $file && ! -L $file ]] || continue
  strip "$file"
  # shellcheck disable=SC2016 # The loader expands it.
  patchelf --set-rpath '$ORIGIN/../lib' "$file"
done

git ls-files --cached --others --exclude-standard -z -- \
  '*.py' pyproject.toml README.md 'docs/*' 'tests/compatibility/releases/*' ':!scripts' | xargs -0 cp --parents -t "$bundle"
cp scripts/bundle_run.sh "$bundle/run"

size_mib=$(($(tar -c "$bundle" | gzip -1 | wc -c) >> 20))
if ((size_mib >= limit_mib)); then
  echo "$bundle packs to $size_mib MiB, and must stay under $limit_mib" >&2
  exit 1
fi
echo "$bundle packs to $size_mib MiB. Copy it to the GPU machine, and there run: ./run test"
