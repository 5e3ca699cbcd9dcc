// Reads PyTorch's tensors for the Python package, which would spend longer on
// thousands of small ones than the GPU does. It is no part of the C ABI, and is
// compiled against neither Python nor PyTorch: the package hands it functions
// of Python's stable ABI and PyTorch's table of DLPack functions, and calls it
// with the GIL held. Every object is opaque here.

#include <dlpack/dlpack.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory_resource>
#include <new>
#include <utility>
#include <vector>

#include "platform/step_heap.h"

namespace {

using gpumemd::StepHeap;
using Object = const void*;
using Objects = std::pmr::vector<Object>;

// DLPack 1.3's DLPackExchangeAPI; Debian 12 has the header of 0.6, whose
// DLTensor is the same. A minor version only appends to the table.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const ExchangeApi* previous;  // Of an older major version, or null.
  const void* managed_tensor_allocator;
  const void* managed_tensor_from_py_object_no_sync;
  const void* managed_tensor_to_py_object_no_sync;
  // Optional. The view's shape and strides point into the tensor.
  int (*dltensor_from_py_object_no_sync)(Object, DLTensor* view);
};

// As _torch_reader.py fills it in.
struct Reader {
  Object (*type_of)(Object);
  Object (*get_attribute)(Object, Object name);
  Object (*call)(Object function, ...);  // The arguments end with null.
  void (*release)(Object);               // It takes null.
  void (*clear_error)();
  ptrdiff_t (*list_size)(Object);
  Object (*list_item)(Object, ptrdiff_t);
  int (*dict_next)(Object, ptrdiff_t*, Object* key, Object* value);
  Object (*dict_item)(Object, Object key);
  const ExchangeApi* exchange;
  Object grad_name, is_sparse_name, is_neg, is_conj, none, yes, no, list_type,
      dict_type, defaultdict_type, tensor_type, parameter_type;
  uint64_t empty_address;

  // The object keeps its type alive.
  Object TypeOf(Object object) const {
    const Object type = type_of(object);
    release(type);
    return type;
  }

  bool IsDict(Object object) const {
    const Object type = TypeOf(object);
    return type == dict_type || type == defaultdict_type;
  }

  bool IsFalse(Object predicate, Object object) const {
    const Object answer = call(predicate, object, nullptr);
    release(answer);
    return answer == no;
  }
};

// A 64-bit hash, which is 0 once it has met something that it cannot vouch for.
class Digest {
 public:
  void Add(uint64_t word) {
    state_ = (state_ ^ word) * 0x9e3779b97f4a7c15U;
    state_ ^= state_ >> 29;
  }
  void Add(const void* pointer) { Add(reinterpret_cast<uintptr_t>(pointer)); }
  uint64_t Finish(bool ok) const { return ok ? state_ | 1 : 0; }

 private:
  uint64_t state_ = 1;
};

// Returns objects[at], and has the processor fetch a later one meanwhile.
Object Visit(const Objects& objects, size_t at) {
  constexpr size_t kLead = 8;
  if (at + kLead < objects.size()) __builtin_prefetch(objects[at + kLead]);
  return objects[at];
}

// Where PyTorch kept its records of some tensors when they were last read, so
// that the processor can fetch each before it is needed. After a backward pass
// none is in the cache. These are hints only: nothing is read through them.
class Trail {
 public:
  // A list is known by its first tensor. There must be one.
  explicit Trail(const Objects& tensors) {
    if (lists_.size() > kMostLists) lists_.clear();
    own_ = lists_.extract(lists_.try_emplace(tensors[0]).first);
    own_.mapped().resize(tensors.size() + kLead);
  }
  ~Trail() { lists_.insert(std::move(own_)); }
  Trail(const Trail&) = delete;
  Trail& operator=(const Trail&) = delete;

  // Notes where tensor `at` has its shape, and fetches what lies around that of
  // a later one.
  void Pass(size_t at, const void* shape) {
    constexpr int kLineBytes = 64;
    own_.mapped()[at] = static_cast<const char*>(shape);
    const char* later = own_.mapped()[at + kLead];
    if (later == nullptr) return;
    for (ptrdiff_t line = -3; line < 3; ++line) {
      __builtin_prefetch(later + line * kLineBytes);
    }
  }

 private:
  static constexpr size_t kLead = 4;
  static constexpr size_t kMostLists = 32;

  using Lists = std::map<Object, std::vector<const char*>>;

  static inline thread_local Lists lists_;
  // Out of `lists_` meanwhile, since PyTorch may call Python, which may come
  // here.
  Lists::node_type own_;
};

void AppendItems(const Reader& reader, Object list, Objects& to) {
  for (ptrdiff_t i = 0, size = reader.list_size(list); i < size; ++i) {
    to.push_back(reader.list_item(list, i));
  }
}

// What DLPack tells of a tensor.
struct Layout {
  uint64_t digest = 0;  // Of dtype, device, shape and strides; 0 if unreadable.
  uint64_t address = 0;
  bool has_neighbours = false;  // Whether a dimension steps by one element.
  const void* shape = nullptr;  // See Trail.
};

// A tensor is unreadable if its memory may not be its values: a subclass, a
// conjugate view, or one with elements and no memory, such as PyTorch's lazy
// zeros. DLPack itself refuses sparse, quantized, nested and meta tensors. It
// takes those that require grad, and gives every stride as PyTorch has it.
Layout ReadLayout(const Reader& reader, Object object) {
  const Object type = reader.TypeOf(object);
  if (type != reader.tensor_type && type != reader.parameter_type) return {};
  DLTensor view;
  if (reader.exchange->dltensor_from_py_object_no_sync(object, &view) != 0) {
    reader.clear_error();
    return {};
  }
  Layout layout;
  bool empty = false;
  Digest digest;
  digest.Add(std::bit_cast<uint64_t>(view.device));
  digest.Add(std::bit_cast<uint32_t>(view.dtype));
  for (int i = 0; i < view.ndim; ++i) {
    empty |= view.shape[i] == 0;
    layout.has_neighbours |= view.shape[i] > 1 && view.strides[i] == 1;
    digest.Add(view.shape[i]);
    digest.Add(view.strides[i]);
  }
  if (!empty && view.data == nullptr) return {};
  if (view.dtype.code == kDLComplex &&
      !reader.IsFalse(reader.is_conj, object)) {
    return {};
  }
  layout.digest = digest.Finish(true);
  layout.shape = view.shape;
  layout.address =
      empty ? reader.empty_address
            : reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
  return layout;
}

// Also refuses a negative view, whose memory has the opposite sign. DLPack does
// not tell, and asking would double the time. But such a view is made from the
// imaginary parts of complex numbers, so no two of its elements are neighbours.
Layout ReadPositiveLayout(const Reader& reader, Object object) {
  const Layout layout = ReadLayout(reader, object);
  const bool is_plain = layout.digest == 0 || layout.has_neighbours ||
                        reader.IsFalse(reader.is_neg, object);
  return is_plain ? layout : Layout{};
}

uint64_t DigestLayouts(const Reader& reader, Object list, uint64_t* addresses) {
  Objects tensors(StepHeap());
  AppendItems(reader, list, tensors);
  Digest digest;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Layout layout = ReadPositiveLayout(reader, Visit(tensors, i));
    if (layout.digest == 0) return 0;
    digest.Add(layout.digest);
    addresses[i] = layout.address;
  }
  return digest.Finish(true);
}

// Adds which objects a dict holds, and appends its values to `values`.
void AddDict(const Reader& reader, Object dict, Objects& values,
             Digest& digest) {
  Object key = nullptr;
  Object value = nullptr;
  for (ptrdiff_t at = 0; reader.dict_next(dict, &at, &key, &value) != 0;) {
    digest.Add(key);
    digest.Add(value);
    values.push_back(value);
  }
  digest.Add(values.size());
}

// Likewise for a list.
void AddList(const Reader& reader, Object list, Objects& values,
             Digest& digest) {
  const size_t first = values.size();
  AppendItems(reader, list, values);
  for (size_t i = first; i < values.size(); ++i) digest.Add(values[i]);
  digest.Add(values.size());
}

// Adds which objects these lists and dicts hold, and returns the values.
Objects AddContents(const Reader& reader, Object list, Digest& digest) {
  Objects containers(StepHeap());
  Objects values(StepHeap());
  AppendItems(reader, list, containers);
  for (size_t i = 0; i < containers.size(); ++i) {
    const Object container = Visit(containers, i);
    const bool is_list = reader.TypeOf(container) == reader.list_type;
    (is_list ? AddList : AddDict)(reader, container, values, digest);
  }
  return values;
}

bool AddTensors(const Reader& reader, const Objects& tensors, Digest& digest) {
  if (tensors.empty()) return true;
  Trail trail(tensors);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Layout layout = ReadLayout(reader, Visit(tensors, i));
    if (layout.digest == 0) return false;
    trail.Pass(i, layout.shape);
    digest.Add(layout.digest);
    digest.Add(layout.address);
  }
  return true;
}

uint64_t DigestContents(const Reader& reader, Object containers, Object holders,
                        Object more) {
  Digest digest;
  AddContents(reader, containers, digest);
  Objects tensors = AddContents(reader, holders, digest);
  AppendItems(reader, more, tensors);
  return digest.Finish(AddTensors(reader, tensors, digest));
}

uint64_t DigestState(const Reader& reader, Object lists, Object state) {
  Digest digest;
  Objects groups(StepHeap());
  Objects parameters(StepHeap());
  AppendItems(reader, lists, groups);
  for (const Object group : groups) {
    if (reader.TypeOf(group) != reader.list_type) return 0;
    AddList(reader, group, parameters, digest);
  }
  if (!reader.IsDict(state)) return 0;
  Objects dicts(StepHeap());
  Objects tensors(StepHeap());
  AddDict(reader, state, dicts, digest);
  for (size_t i = 0; i < dicts.size(); ++i) {
    if (!reader.IsDict(Visit(dicts, i))) return 0;
    AddDict(reader, dicts[i], tensors, digest);
  }
  return digest.Finish(AddTensors(reader, tensors, digest));
}

uint64_t ReadFlags(const Reader& reader, Object list, Object name,
                   uint8_t* flags) {
  Objects owners(StepHeap());
  AppendItems(reader, list, owners);
  for (size_t i = 0; i < owners.size(); ++i) {
    const Object owner = Visit(owners, i);
    const bool is_dict = reader.TypeOf(owner) == reader.dict_type;
    const Object flag = is_dict ? reader.dict_item(owner, name)
                                : reader.get_attribute(owner, name);
    flags[i] = flag == reader.yes ? 1 : 0;
    const bool is_bool = flag == reader.yes || flag == reader.no;
    if (!is_dict) reader.release(flag);
    if (!is_bool) return 0;
  }
  return 1;
}

uint64_t FindGradients(const Reader& reader, Object list, uint8_t* flags) {
  for (ptrdiff_t i = 0, size = reader.list_size(list); i < size; ++i) {
    const Object gradient =
        reader.get_attribute(reader.list_item(list, i), reader.grad_name);
    if (gradient == nullptr) return 0;  // With Python's exception set.
    if (gradient == reader.none) {
      reader.release(gradient);
      continue;
    }
    if (reader.TypeOf(gradient) != reader.tensor_type) {  // Left to Python.
      reader.release(gradient);
      return 0;
    }
    const Object sparse = reader.get_attribute(gradient, reader.is_sparse_name);
    reader.release(gradient);
    reader.release(sparse);
    if (sparse == nullptr) return 0;
    flags[i] = sparse == reader.no ? 1 : 0;
  }
  return 1;
}

uint64_t ReadParameters(const Reader& reader, Object list, uint64_t* known,
                        uint64_t* addresses, bool learn) {
  Objects parameters(StepHeap());
  AppendItems(reader, list, parameters);
  Digest all;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Object parameter = Visit(parameters, i);
    const Layout weight = ReadLayout(reader, parameter);
    if (weight.digest == 0) return 0;
    all.Add(weight.digest);
    all.Add(weight.address);
    const Object object = reader.get_attribute(parameter, reader.grad_name);
    if (object == nullptr) return 0;  // With Python's exception set.
    const Layout gradient = ReadPositiveLayout(reader, object);
    reader.release(object);
    addresses[i] = gradient.address;
    if (object == reader.none) continue;
    Digest pair;
    pair.Add(weight.digest);
    pair.Add(gradient.digest);
    const uint64_t found = pair.Finish(gradient.digest != 0);
    if (learn) known[i] = found;
    if (found == 0 || found != known[i]) return 0;
  }
  return all.Finish(true);
}

// Out of memory, it vouches for nothing.
template <typename Read, typename... Arguments>
uint64_t Vouch(Read read, const void* reader, Arguments... arguments) {
  try {
    return read(*static_cast<const Reader*>(reader), arguments...);
  } catch (const std::bad_alloc&) {
    return 0;
  }
}

}  // namespace

extern "C" {

// Of a DLPackExchangeAPI and its older versions, the one that a Reader can
// use, or null.
const void* gpumemd_private_usable_exchange(const void* newest) {
  const auto* api = static_cast<const ExchangeApi*>(newest);
  while (api != nullptr && api->major_version != 1) api = api->previous;
  return api != nullptr && api->dltensor_from_py_object_no_sync != nullptr
             ? api
             : nullptr;
}

// _torch_reader.py gives the contracts of the rest.

uint64_t gpumemd_private_digest_layouts(const void* reader, Object list,
                                        uint64_t* addresses) {
  return Vouch(DigestLayouts, reader, list, addresses);
}

uint64_t gpumemd_private_digest_state(const void* reader, Object lists,
                                      Object state) {
  return Vouch(DigestState, reader, lists, state);
}

uint64_t gpumemd_private_digest_contents(const void* reader, Object containers,
                                         Object holders, Object more) {
  return Vouch(DigestContents, reader, containers, holders, more);
}

uint64_t gpumemd_private_read_flags(const void* reader, Object list,
                                    Object name, uint8_t* flags) {
  return Vouch(ReadFlags, reader, list, name, flags);
}

uint64_t gpumemd_private_find_gradients(const void* reader, Object list,
                                        uint8_t* flags) {
  return Vouch(FindGradients, reader, list, flags);
}

uint64_t gpumemd_private_read_parameters(const void* reader, Object list,
                                         uint64_t* known, uint64_t* addresses,
                                         int learn) {
  return Vouch(ReadParameters, reader, list, known, addresses, learn != 0);
}

}  // extern "C"
