// Preloaded into a process, it counts the bytes of PyTorch's CPU tensors on all threads; the profiler sees only one.
// PyTorch takes each from posix_memalign.

#include <dlfcn.h>

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <unordered_map>

extern "C" void __libc_free(void*);

namespace {
std::mutex lock;
std::unordered_map<void*, size_t>* sizes;  // never destroyed, since frees go on after static destructors
size_t in_use, peak;
__attribute__((tls_model("initial-exec"))) thread_local bool is_counting;  // the map frees memory too

struct Counting {
    std::lock_guard<std::mutex> held{lock};
    Counting() { is_counting = true; }
    ~Counting() { is_counting = false; }
};
}  // namespace

extern "C" int posix_memalign(void** address, size_t alignment, size_t bytes) {
    static auto real = reinterpret_cast<int (*)(void**, size_t, size_t)>(dlsym(RTLD_NEXT, "posix_memalign"));
    int failure = real(address, alignment, bytes);
    if (!failure) {
        Counting counting;
        if (!sizes) sizes = new std::unordered_map<void*, size_t>;
        (*sizes)[*address] = bytes;
        peak = std::max(peak, in_use += bytes);
    }
    return failure;
}

extern "C" void free(void* address) {
    if (sizes && !is_counting && reinterpret_cast<size_t>(address) % 64 == 0) {
        Counting counting;
        if (auto found = sizes->find(address); found != sizes->end()) {
            in_use -= found->second;
            sizes->erase(found);
        }
    }
    __libc_free(address);
}

// Returns the most bytes in use since the last call.
extern "C" size_t take_tensor_peak() {
    Counting counting;
    size_t found = peak;
    peak = in_use;
    return found;
}
