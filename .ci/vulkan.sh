# Source this to run the `webgpu` device without a GPU, on Mesa's software Vulkan adapter.
# It needs Debian or Ubuntu, and micromamba: Debian 12's own Mesa is too old.

if ! dpkg -s libvulkan1 >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends libvulkan1
fi

lavapipe="${XDG_CACHE_HOME:-$HOME/.cache}/aionn-lavapipe-26"
export VK_ICD_FILENAMES="$lavapipe/share/vulkan/icd.d/lvp_icd.$(uname -m).json"
export ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1

if [ ! -f "$VK_ICD_FILENAMES" ]; then
    micromamba create --yes --quiet --prefix "$lavapipe" --channel conda-forge 'mesa-lavapipe=26'
fi
