#include "daemon/config_file.h"
#include "daemon/quantities.h"
#include "tests/support/checks.h"

namespace gpumemd {
namespace {

using testing::ElementsAre;
using testing::Pair;

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;
constexpr uint64_t kMiB = uint64_t{1} << 20;
constexpr uint64_t kGiB = uint64_t{1} << 30;
constexpr char kUuid[] = "GPU-0123abcd-0000-1111-2222-333344445555";

constexpr char kWhole[] = R"(
host_budget = "8 gb"
idle_sleep = "1h30m"
spares = ["400MiB", 2097152]
admit_unlisted = false
log_level = "Debug"

[admin]
group = "root"

[admin.tcp]
address = "[::1]:7443"
certificate = "tls/node.pem"
private_key = "/keys/node.key"
client_ca = "../ca.pem"

[metrics]
address = "127.0.0.1:9464"

[defaults]
devices = ["host"]
max_pools = 7
quota.host = "1GiB"
quota.GPU-0123ABCD-0000-1111-2222-333344445555 = "2Gi"

[tenants.heir]
users = ["root", 1234]

[tenants.own]
groups = 55
socket_directory = "/run/own/"
devices = ["GPU", "host"]
quota = { gpu = "12.5%" }
max_segments = 8
max_connections = 9
)";

absl::StatusOr<Config> Parse(std::string_view text) {
  return ParseConfig(text, "/etc/gpumemd/a.toml");
}

TEST(QuantitiesTest, SizesAreReadAsPeopleWriteThem) {
  const std::vector<std::pair<std::string, uint64_t>> cases = {
      {"8GiB", 8 * kGiB},
      {"8 gb", 8'000'000'000},
      {"512Mi", 512 * kMiB},
      {" 1.5 GIB ", 1536 * kMiB},
      {"8\u00a0GiB", 8 * kGiB},
      {"2k", 2000},
      {"4096", 4096},
      {"1_000 bytes", 1000},
      {".5KiB", 512},
      {"0", 0},
      {"1.001GB", 1'001'000'000},
      {"1024PiB", uint64_t{1} << 60}};
  for (const auto& [text, bytes] : cases) {
    SCOPED_TRACE(text);
    ASSERT_OK_AND_ASSIGN(const Size size, ParseSize(text));
    EXPECT_EQ(size, Size{bytes});
    EXPECT_EQ(ParseSize(FormatSize(size)).value_or(Size{1}), size);
  }
  EXPECT_EQ(ParseSize("50 %").value().Of(80 * kGiB), 40 * kGiB);
}

TEST(QuantitiesTest, DoubtfulSizesAreRefused) {
  for (const char* text : {"", "GiB", "-1GiB", "8 gigs", "1e9", "1.2.3G",
                           "8GiB 2", "1 000", "nan", "99999999999999999999"}) {
    EXPECT_TRUE(Fails(ParseSize(text), kInvalid, "is not a size")) << text;
  }
  EXPECT_TRUE(Fails(ParseSize("1,5GiB"), kInvalid, "no comma"));
  EXPECT_TRUE(Fails(ParseSize("0.5"), kInvalid, "add a unit"));
  EXPECT_TRUE(Fails(ParseSize("100.1%"), kInvalid, "the most is 100%"));
  EXPECT_TRUE(Fails(ParseSize("16384PiB"), kInvalid, "too much"));
}

TEST(QuantitiesTest, DurationsNeedAUnit) {
  EXPECT_EQ(ParseDuration("200ms").value(), absl::Milliseconds(200));
  EXPECT_EQ(ParseDuration("1h 30 Min").value(), absl::Minutes(90));
  EXPECT_EQ(ParseDuration("1.5 days").value(), absl::Hours(36));
  EXPECT_EQ(ParseDuration("Never").value(), absl::InfiniteDuration());
  for (const char* text : {"", "600", "0", "1h30", "-1s", "10 moons", "1:30"}) {
    EXPECT_TRUE(Fails(ParseDuration(text), kInvalid, "not a duration")) << text;
  }
  EXPECT_TRUE(Fails(ParseDuration("9999999999w"), kInvalid, "too long"));
}

TEST(ConfigTest, EmptyFileMeansTheDefaults) {
  ASSERT_OK_AND_ASSIGN(const Config config, Parse("# Nothing.\n"));
  EXPECT_EQ(FormatConfig(config), FormatConfig(Config()));
}

TEST(ConfigTest, EveryKeyIsRead) {
  ASSERT_OK_AND_ASSIGN(const Config config, Parse(kWhole));
  EXPECT_EQ(config.host_budget, Size{8'000'000'000});
  EXPECT_EQ(config.idle_sleep, absl::Minutes(90));
  EXPECT_THAT(config.spares, ElementsAre(400 * kMiB, 2 * kMiB));
  EXPECT_FALSE(config.admit_unlisted);
  EXPECT_EQ(config.log_level, LogLevel::kDebug);
  EXPECT_EQ(config.admin_group, 0U);
  EXPECT_EQ(config.admin_tcp,
            (AdminTcpConfig{"[::1]:7443", "/etc/gpumemd/tls/node.pem",
                            "/keys/node.key", "/etc/ca.pem"}));
  EXPECT_EQ(config.metrics_address, "127.0.0.1:9464");
  EXPECT_THAT(config.defaults.quotas, ElementsAre(Pair(kUuid, Size{2 * kGiB}),
                                                  Pair("host", Size{kGiB})));
  EXPECT_THAT(config.tenants.at("heir").uids, ElementsAre(0, 1234));
  EXPECT_THAT(config.tenants.at("own").gids, ElementsAre(55));
  EXPECT_EQ(config.tenants.at("own").socket_directory, "/run/own");
}

TEST(ConfigTest, TenantsInheritWhatTheyDoNotSet) {
  ASSERT_OK_AND_ASSIGN(const Config config, Parse(kWhole));
  EXPECT_EQ(config.tenants.at("heir").policy, config.defaults);
  const TenantPolicy own{
      .devices = {{"gpu", "host"}},
      .quotas = {{"gpu", {.fraction = 0.125}}, {"host", {kGiB}}},
      .max_pools = 7,
      .max_segments = 8,
      .max_connections = 9};
  EXPECT_EQ(config.tenants.at("own").policy, own);
}

TEST(ConfigTest, PrintedSettingsReadBackTheSame) {
  ASSERT_OK_AND_ASSIGN(const Config config, Parse(kWhole));
  ASSERT_OK_AND_ASSIGN(const Config again, Parse(FormatConfig(config)));
  EXPECT_EQ(FormatConfig(again), FormatConfig(config));
  EXPECT_EQ(again.tenants.at("own").policy, config.tenants.at("own").policy);
}

TEST(ConfigTest, WindowsEditorsFileIsRead) {
  ASSERT_OK_AND_ASSIGN(const Config config,
                       Parse("\xef\xbb\xbfhost_budget = '1GiB'\r\n\r\n"));
  EXPECT_EQ(config.host_budget, Size{kGiB});
}

TEST(ConfigTest, MistakeIsRefusedWithItsLineAndARemedy) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"\n\nhost_bugdet = 1", ":3: host_bugdet: unknown key; the keys of the"},
      {"[defaults]\nusers = [1]", ":2: defaults.users: unknown key"},
      {"\n[tenant.a]", ":2: tenant: unknown key"},
      {"\nhost_budget = 8GiB", ":2: 'host_budget = 8GiB' is not TOML"},
      {"host_budget = 0.5", ":1: host_budget: must be a size in quotes"},
      {"host_budget = -1", ":1: host_budget: '-1' is not a size"},
      {"idle_sleep = 600", ":1: idle_sleep: '600' is not a duration"},
      {"spares = [\n'1GiB',\n'5%']", ":3: spares: must hold sizes"},
      {"admit_unlisted = 'no'", ":1: admit_unlisted: must be true or false"},
      {"log_level = 'loud'", ":1: log_level: 'loud' is no level"},
      {"metrics = 9464", ":1: metrics: must be a table"},
      {"[metrics]\naddress = ':9464'", ":2: metrics.address: ':9464' is not"},
      {"metrics.address = 'a:1,b:2'", "is not HOST:PORT"},
      {"\n[admin.tcp]\naddress = 'a:1'", ":2: admin.tcp: add certificate"},
      {"admin.group = 'no such group'", "there is no group 'no such group'"},
      {"[defaults]\nquota = '1GiB'", ":2: defaults.quota: must name its dev"},
      {"defaults.quota = { gpu = 1, GPU = 2 }", "gpu has two quotas"},
      {"defaults.devices = [0]", "'0' is no device"},
      {"defaults.max_pools = -1", "must be a whole number"},
      {"[tenants.'../x']", ":1: tenants.../x: '../x' cannot name a tenant"},
      {"tenants.a.users = [-1]", "there is no user '-1'"},
      {"tenants.a.users = [0]\ntenants.b.users = ['root']",
       ":2: tenants.b.users: user 0 belongs to tenant a too"},
      {"tenants.a.socket_directory = '/x'\ntenants.b.socket_directory = '/x/.'",
       ":2: tenants.b.socket_directory: '/x' belongs to tenant a too"},
      {"tenants.a.socket_directory = '~/x'", "write the path out"},
      {R"("\u001b[2J" = 1)", R"(:1: \x1b[2J: unknown key)"},
      {"# a\rhost_budget = 1", ":1: a line ends in CR alone"},
      {"\xff\xfeh", ":1: this is UTF-16"},
      {std::string(300, '.'), ":1: the line has over 200 dots"}};
  for (const auto& [text, words] : cases) {
    EXPECT_TRUE(Fails(Parse(text), kInvalid, words)) << text;
  }
}

TEST(ConfigTest, OnlyARegularFileIsRead) {
  EXPECT_TRUE(Fails(LoadConfig("/dev/zero"), kInvalid, "no regular file"));
  EXPECT_TRUE(Fails(LoadConfig("/no/such.toml"), absl::StatusCode::kNotFound,
                    "check --config"));
}

}  // namespace
}  // namespace gpumemd
