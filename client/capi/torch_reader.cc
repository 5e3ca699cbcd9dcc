// Reads PyTorch's tensors for the Python package, which would spend longer on
// thousands of small ones than the GPU does. It is no part of the C ABI, and is
// compiled against neither Python nor PyTorch: the package hands it functions
// of their stable ABIs, and calls it with the GIL held.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>

namespace {

using Object = const char*;

template <typename T>
using Getter = int32_t (*)(const void* tensor, T* result);

// As _torch_reader.py fills it in.
struct Reader {
  Object (*get_attribute)(Object, Object name);
  void (*release)(Object);
  ptrdiff_t (*list_size)(Object);
  Object (*list_item)(Object, ptrdiff_t);
  int (*dict_next)(Object, ptrdiff_t*, Object* key, Object* value);
  Getter<void*> data;
  Getter<int64_t> rank;
  Getter<int64_t*> sizes, strides;
  Getter<int32_t> layout, dtype, device_type, device_index;
  Object grad_name, none, list_type, dict_type, defaultdict_type, tensor_type,
      parameter_type;
  uint64_t type_offset, tensor_offset;
  int64_t strided;
  uint64_t empty_address;

  Object TypeOf(Object object) const {
    Object type = nullptr;
    std::memcpy(static_cast<void*>(&type), object + type_offset, sizeof(type));
    return type;
  }
  bool IsTensor(Object type) const {
    return type == tensor_type || type == parameter_type;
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

bool AddAddresses(const Reader& reader, Object object, int depth,
                  Digest& digest) {
  const Object type = reader.TypeOf(object);
  if (reader.IsTensor(type)) {
    void* data = nullptr;
    if (reader.data(object + reader.tensor_offset, &data) != 0) return false;
    digest.Add(object);
    digest.Add(data);
    return true;
  }
  digest.Add(type);
  if (depth == 0) return false;
  if (type == reader.list_type) {
    for (ptrdiff_t i = 0, size = reader.list_size(object); i < size; ++i) {
      const Object item = reader.list_item(object, i);
      if (!AddAddresses(reader, item, depth - 1, digest)) return false;
    }
    return true;
  }
  if (type != reader.dict_type && type != reader.defaultdict_type) return false;
  Object key = nullptr;
  Object value = nullptr;
  for (ptrdiff_t at = 0; reader.dict_next(object, &at, &key, &value) != 0;) {
    digest.Add(key);
    if (!AddAddresses(reader, value, depth - 1, digest)) return false;
  }
  return true;
}

// Sizes or strides.
bool AddExtents(const Reader& reader, Getter<int64_t*> get, Object object,
                Digest& digest, bool* has_zero = nullptr) {
  const void* tensor = object + reader.tensor_offset;
  int64_t rank = 0;
  int64_t* extents = nullptr;
  if (reader.rank(tensor, &rank) != 0 || get(tensor, &extents) != 0) {
    return false;
  }
  digest.Add(rank);
  for (int64_t i = 0; i < rank; ++i) {
    digest.Add(extents[i]);
    if (has_zero != nullptr && extents[i] == 0) *has_zero = true;
  }
  return true;
}

bool AddLayout(const Reader& reader, Object object, uint64_t& address,
               Digest& digest) {
  if (!reader.IsTensor(reader.TypeOf(object))) return false;
  const void* tensor = object + reader.tensor_offset;
  int32_t number = 0;
  if (reader.layout(tensor, &number) != 0 || number != reader.strided) {
    return false;
  }
  for (const auto get :
       {&Reader::dtype, &Reader::device_type, &Reader::device_index}) {
    if ((reader.*get)(tensor, &number) != 0) return false;
    digest.Add(static_cast<uint32_t>(number));
  }
  bool empty = false;
  void* data = nullptr;
  if (!AddExtents(reader, reader.sizes, object, digest, &empty) ||
      !AddExtents(reader, reader.strides, object, digest) ||
      reader.data(tensor, &data) != 0) {
    return false;
  }
  address = empty ? reader.empty_address : reinterpret_cast<uintptr_t>(data);
  return address != 0;
}

}  // namespace

extern "C" {

// A digest of which tensors these lists and dicts hold, and of their addresses.
uint64_t gpumemd_private_digest_addresses(const void* reader, Object nested) {
  Digest digest;
  return digest.Finish(
      AddAddresses(*static_cast<const Reader*>(reader), nested, 4, digest));
}

// A digest of the dtypes, devices, shapes and strides of a list of tensors.
// Fills in their addresses.
uint64_t gpumemd_private_digest_layouts(const void* opaque, Object list,
                                        uint64_t* addresses) {
  const Reader& reader = *static_cast<const Reader*>(opaque);
  Digest digest;
  bool ok = true;
  for (ptrdiff_t i = 0, size = reader.list_size(list); ok && i < size; ++i) {
    ok = AddLayout(reader, reader.list_item(list, i), addresses[i], digest);
  }
  return digest.Finish(ok);
}

// Fills in the addresses of the gradients that a list of parameters has.
// Returns 1 if each, with its parameter's strides, has the digest in `known`;
// with `learn`, it is put there first.
uint64_t gpumemd_private_read_gradients(const void* opaque, Object list,
                                        uint64_t* known, uint64_t* addresses,
                                        int learn) {
  const Reader& reader = *static_cast<const Reader*>(opaque);
  for (ptrdiff_t i = 0, size = reader.list_size(list); i < size; ++i) {
    const Object parameter = reader.list_item(list, i);
    if (!reader.IsTensor(reader.TypeOf(parameter))) return 0;
    const Object gradient = reader.get_attribute(parameter, reader.grad_name);
    if (gradient == nullptr) return 0;  // With Python's exception set.
    Digest digest;
    const uint64_t found =
        digest.Finish(gradient != reader.none &&
                      AddLayout(reader, gradient, addresses[i], digest) &&
                      AddExtents(reader, reader.strides, parameter, digest));
    reader.release(gradient);
    if (gradient == reader.none) continue;
    if (learn != 0) known[i] = found;
    if (found == 0 || found != known[i]) return 0;
  }
  return 1;
}

}  // extern "C"
