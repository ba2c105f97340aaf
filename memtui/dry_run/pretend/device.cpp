// Makes `cuda:0` a real device of PyTorch's dispatcher, with no GPU behind it.
//
// Its tensors are plain tensors, so autograd, autocast and every composite operator are PyTorch's own
// code. Their memory is address space, which stays untouched unless a tensor is small enough to be
// computed. Python decides everything else: whether a request is served, and what each kernel does.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <atomic>
#include <deque>
#include <mutex>

// Declared here, so that no headers of Python's need be installed. The last two came with 3.11.
extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int);
int PyObject_IsInstance(void*, void*);
void* PyObject_CallFunctionObjArgs(void*, ...);
void* PyThreadState_Get();
void PyThreadState_EnterTracing(void*) __attribute__((weak));
void PyThreadState_LeaveTracing(void*) __attribute__((weak));
}

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::Stream;
using Subclasses = at::impl::PythonTorchFunctionTLS;

const Device kCard(c10::kCUDA, 0);

// Takes a block's address and size. Returns the bytes now reserved, or -1 to refuse the request.
int64_t (*ask_for_block)(void*, size_t);
void (*refuse_second_device)();

void require_the_card(std::optional<Device> device) {
  if (device && device->index() > 0) refuse_second_device();
}

// While one of these lives, the profiler sees no operator and no Python call, and neither autocast nor
// a tensor's subclass takes part. So our own work looks like the inside of one real kernel.
class AsOneKernel {
 public:
  AsOneKernel() {
    set_tracing(false);
    Subclasses::set_disabled_state(at::impl::ALL_DISABLED);
  }

  ~AsOneKernel() {
    Subclasses::set_disabled_state(subclasses_);
    set_tracing(true);
    PyGILState_Release(gil_);
  }

 private:
  static void set_tracing(bool is_on) {
    void* thread = PyThreadState_Get();
    if (PyThreadState_EnterTracing) {
      is_on ? PyThreadState_LeaveTracing(thread) : PyThreadState_EnterTracing(thread);
    } else {
      constexpr int kTracingInPython310 = 11;  // after four pointers and three ints
      static_cast<int*>(thread)[kTracingInPython310] += is_on ? -1 : 1;
    }
  }

  int gil_ = PyGILState_Ensure();
  at::impl::TorchFunctionDisabledState subclasses_ = Subclasses::get_disabled_state();
  at::RecordFunctionGuard no_operators_{false};
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

// The allocator.

constexpr size_t kMappedFromBytes = 1 << 16, kRoundingBytes = 512;
std::atomic<int64_t> allocated_bytes, reserved_bytes;

// A block can be freed on any thread and under any lock, so Python hears of that only when it asks.
std::mutex freed_lock;
auto& freed = *new std::deque<void*>;

struct Block {
  void* address;
  size_t size;

  explicit Block(size_t size) : size(size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    address = size < kMappedFromBytes ? calloc(size, 1)
                                      : mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    TORCH_CHECK(address && address != MAP_FAILED, "no address space for ", size, " bytes");
  }

  ~Block() { size < kMappedFromBytes ? free(address) : void(munmap(address, size)); }

  void report(int sign) const {
    int64_t change = sign * int64_t((size + kRoundingBytes - 1) / kRoundingBytes * kRoundingBytes);
    int64_t total = allocated_bytes += change;
    c10::reportMemoryUsageToProfiler(address, change, total, reserved_bytes, kCard);
  }
};

void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  block->report(-1);
  std::lock_guard<std::mutex> held(freed_lock);
  freed.push_back(block->address);
}

struct CardAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return c10::DataPtr(nullptr, kCard);
    auto block = std::make_unique<Block>(size);
    int64_t reserved = (AsOneKernel(), ask_for_block(block->address, size));
    if (reserved < 0) {
      c10::reportOutOfMemoryToProfiler(size, allocated_bytes, reserved_bytes, kCard);
      TORCH_CHECK_WITH(OutOfMemoryError, false,
                       "CUDA out of memory. Tried to allocate ", size >> 20, " MiB.");
    }
    reserved_bytes = reserved;
    block->report(+1);
    void* address = block->address;
    return c10::DataPtr(address, block.release(), release, kCard);
  }

  void copy_data(void*, const void*, size_t) const override {}
};

auto* const allocator = new CardAllocator;
const c10::DispatchKeySet kOnTheCard(DispatchKey::CUDA);

at::Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> type,
                 std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool>,
                 std::optional<c10::MemoryFormat> format) {
  require_the_card(device);
  return at::detail::empty_generic(size, allocator, kOnTheCard, c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<c10::ScalarType> type, std::optional<c10::Layout>,
                         std::optional<Device> device, std::optional<bool>) {
  require_the_card(device);
  auto dtype = c10::dtype_or_default(type);
  return at::detail::empty_strided_generic(size, stride, allocator, kOnTheCard, dtype);
}

// What the dispatcher and autograd ask of a device. There is one stream, and its work ends at once.

struct CardGuard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kCard; }
  Device exchangeDevice(Device device) const override { return require_the_card(device), kCard; }
  void setDevice(Device device) const override { require_the_card(device); }
  void uncheckedSetDevice(Device) const noexcept override {}

  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, kCard); }
  Stream getDefaultStream(Device) const override { return getStream(kCard); }
  Stream getNewStream(Device, int) const override { return getStream(kCard); }
  Stream getStreamFromGlobalPool(Device, bool) const override { return getStream(kCard); }
  Stream exchangeStream(Stream) const override { return getStream(kCard); }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}

  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }
};

// It claims cuDNN too, since PyTorch then chooses the batch norm that a real card would run.
struct CardHooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex current_device() const override { return 0; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  void deviceSynchronize(DeviceIndex) const override {}

  bool hasCuDNN() const override { return true; }
  bool compiledWithCuDNN() const override { return true; }
  long versionCuDNN() const override { return 91000; }
  long versionRuntimeCuDNN() const override { return versionCuDNN(); }
  double batchnormMinEpsilonCuDNN() const override { return 0; }

  c10::Allocator* getCUDADeviceAllocator() const override { return allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
};

// A kernel of another backend, lent to the card.
struct LentKernel : c10::OperatorKernel {
  c10::SafeKernelFunction kernel;
  bool is_opaque;

  LentKernel(c10::SafeKernelFunction kernel, bool is_opaque)
      : kernel(std::move(kernel)), is_opaque(is_opaque) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    std::optional<AsOneKernel> unseen;
    if (is_opaque) unseen.emplace();
    kernel.callBoxed(op, keys, stack);
  }
};

torch::Library* kernels;

// PyTorch warns of each kernel that replaces another.
struct NoWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
  c10::WarningUtils::WarningHandlerGuard in_force{this};
};

// Python's `float()`. It turns a subclass into a plain float, and so would lose an unknown number.

using Vectorcall = void* (*)(void*, void* const*, size_t, void*);
Vectorcall pythons_float;
void *diverted_classes, *float_of_those;

void* call_float(void* type, void* const* arguments, size_t count_and_flag, void* keywords) {
  bool has_one = (count_and_flag & (SIZE_MAX >> 1)) == 1;
  int is_diverted = has_one ? PyObject_IsInstance(arguments[0], diverted_classes) : 0;
  if (is_diverted < 0) return nullptr;
  return is_diverted ? PyObject_CallFunctionObjArgs(float_of_those, arguments[0], nullptr)
                     : pythons_float(type, arguments, count_and_flag, keywords);
}

}  // namespace

extern "C" {

void install(int64_t (*on_request)(void*, size_t), void (*on_second_device)()) {
  NoWarnings quiet;
  ask_for_block = on_request;
  refuse_second_device = on_second_device;
  c10::SetAllocator(c10::kCUDA, allocator, /*priority=*/200);
  c10::impl::device_guard_impl_registry[size_t(c10::kCUDA)].store(new CardGuard);
  // PyTorch makes its hooks once and has no way to replace them, so ours are built in their place.
  static_assert(sizeof(CardHooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) CardHooks;
  kernels = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  kernels->impl("empty.memory_format", TORCH_FN(empty));
  kernels->impl("empty_strided", TORCH_FN(empty_strided));
}

// Gives the card whatever kernel `backend` has for an operator such as `aten::add.out`.
void lend_kernel(const char* full_name, const char* backend, bool is_opaque) {
  NoWarnings quiet;
  auto op = c10::Dispatcher::singleton().findOp(torch::jit::parseName(full_name)).value();
  auto kernel = op.getComputedKernelForDispatchKey(c10::parseDispatchKey(backend));
  auto lent = std::make_unique<LentKernel>(kernel, is_opaque);
  kernels->impl(full_name, torch::CppFunction::makeFromBoxedFunctor(std::move(lent)));
}

// From now on `float(x)` is `function(x)`, for an instance of `classes`. The caller keeps both alive.
void divert_float(Vectorcall* slot, void* classes, void* function) {
  diverted_classes = classes;
  float_of_those = function;
  pythons_float = *slot;
  *slot = call_float;
}

// The address of the oldest freed block that Python has not heard of, or null.
void* next_freed() {
  std::lock_guard<std::mutex> held(freed_lock);
  if (freed.empty()) return nullptr;
  void* address = freed.front();
  freed.pop_front();
  return address;
}

}  // extern "C"
