#include "gpumemd/client.h"
#include "tests/support/checks.h"
#include "tests/support/test_daemon.h"

namespace gpumemd {
namespace {

TEST(PoolTest, DurablePoolKeepsItsBytesThroughARestart) {
  TestDaemon daemon;
  ASSERT_OK_AND_ASSIGN(Client client, Client::Connect({daemon.directory()}));
  const TensorSpec spec{"a", DType::kInt32, {4}};
  {
    ASSERT_OK_AND_ASSIGN(
        Pool pool, client.OpenPool("p", Device::Host(), {.durable = true}));
    ASSERT_OK_AND_ASSIGN(const Tensor tensor, pool.GetOrCreateTensor(spec));
    static_cast<int*>(tensor.data())[3] = 7;
    ASSERT_OK_AND_ASSIGN(void* block, pool.Allocate(100));
    EXPECT_OK(pool.Free(block));
  }
  daemon.Kill();
  ASSERT_OK(daemon.Start());
  ASSERT_OK_AND_ASSIGN(Pool pool, client.OpenPool("p", Device::Host()));
  ASSERT_OK(daemon.Start());
  ASSERT_OK(pool.Sleep());
  ASSERT_OK(pool.Wake());
  ASSERT_OK_AND_ASSIGN(const Tensor tensor, pool.GetOrCreateTensor(spec));
  EXPECT_EQ(static_cast<int*>(tensor.data())[3], 7);
}

}  // namespace
}  // namespace gpumemd
