// What shared host memory withstands from those who hold it, and on older kernels.
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <array>
#include <cstring>
#include <numeric>
#include <thread>

#include "absl/strings/str_cat.h"
#include "base/testing.h"
#include "base/units.h"
#include "loader/device/device_spec.h"

namespace weightlift {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr uint64_t kBytes = 2 * kHugePageBytes + kPageBytes;
constexpr uint32_t kSealFutureWrite = 0x10;
constexpr uint32_t kPopulateWrite = 23;
constexpr uint32_t kCollapse = 25;

// A system call to fail, whenever its third argument is this.
struct Refusal {
  uint32_t call;
  uint32_t argument;
  uint32_t error = EINVAL;
};

// Runs `body` on a thread of its own, to which the kernel refuses these calls.
void WithRefusals(const std::vector<Refusal>& refusals, const std::function<void()>& body) {
  std::thread([&] {
    ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    for (const Refusal& refusal : refusals) {
      std::array<sock_filter, 6> steps = {{
          BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
          BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, refusal.call, 0, 3),
          BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
          BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, refusal.argument, 0, 1),
          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | refusal.error),
          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
      }};
      const sock_fprog filter = {steps.size(), steps.data()};
      ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
    }
    body();
  }).join();
}

class SharedHostRegionTest : public testing::Test {
 protected:
  absl::StatusOr<std::unique_ptr<Region>> Allocate(const std::vector<uint64_t>& sizes = {kBytes}) {
    WL_ASSIGN_OR_RETURN(auto region, device->Allocate(sizes, Sharing::kShareable, fallbacks));
    WL_RETURN_IF_ERROR(region->MakeResident(0, std::reduce(sizes.begin(), sizes.end()), fallbacks));
    return region;
  }

  absl::StatusOr<std::unique_ptr<Region>> Import(int fd, Access access, uint64_t bytes = kBytes) {
    return device->Import({&bytes, 1}, access, [&] { return Descriptor(dup(fd)); });
  }

  static char* Data(const Region& region) { return reinterpret_cast<char*>(region.address()); }

  static void ExpectResident(Region& region) {
    WL_ASSERT_OK_AND_ASSIGN(const auto shared, region.Export(Access::kWrite));
    for (const SharedBuffer& buffer : shared) {
      struct stat status{};
      ASSERT_EQ(fstat(buffer.fd.get(), &status), 0);
      EXPECT_GE(static_cast<uint64_t>(status.st_blocks) * 512, buffer.bytes);
    }
  }

  // Returns the memfd seals that prevent the writes.
  int ExpectReadersCannotWrite() {
    const auto region = Allocate().value();
    std::memset(Data(*region), 'w', kBytes);
    const auto shared = region->Export(Access::kRead).value();
    const int given = shared[0].fd.get();
    const Descriptor reopened(open(absl::StrCat("/proc/self/fd/", given).c_str(), O_RDWR));
    for (const int fd : {given, reopened.get()}) {
      EXPECT_EQ(pwrite(fd, "x", 1, 0), -1);
      EXPECT_EQ(ftruncate(fd, 0), -1);
      EXPECT_EQ(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, kPageBytes), -1);
      EXPECT_FALSE(Import(fd, Access::kWrite).ok());
    }
    const auto reader = Import(given, Access::kRead).value();
    EXPECT_EQ(mprotect(Data(*reader), kPageBytes, PROT_READ | PROT_WRITE), -1);
    EXPECT_EQ(madvise(Data(*reader), kPageBytes, MADV_REMOVE), -1);
    EXPECT_TRUE(std::string_view(Data(*reader), kBytes) == std::string(kBytes, 'w'));
    EXPECT_EQ(std::memcmp(Data(*region), Data(*reader), kBytes), 0);
    EXPECT_THAT(region->Export(Access::kWrite), IsError(StatusCode::kFailedPrecondition, "sealed"));
    WL_EXPECT_OK(region->Export(Access::kRead));
    return fcntl(given, F_GET_SEALS);
  }

  std::unique_ptr<Device> device = OpenDevice({.name = "cpu:0"}).value();
  Fallbacks fallbacks;
};

TEST_F(SharedHostRegionTest, TakesThePagesOfARangeAndKeepsWhatTheyHold) {
  const std::vector<uint64_t> sizes(4, kHugePageBytes);
  WL_ASSERT_OK_AND_ASSIGN(const auto region,
                          device->Allocate(sizes, Sharing::kShareable, fallbacks));
  WL_ASSERT_OK(region->MakeResident(kHugePageBytes, kHugePageBytes + 1, fallbacks));
  WL_ASSERT_OK_AND_ASSIGN(const auto shared, region->Export(Access::kWrite));
  std::vector<uint64_t> taken;
  for (const SharedBuffer& buffer : shared) {
    struct stat status{};
    ASSERT_EQ(fstat(buffer.fd.get(), &status), 0);
    taken.push_back(status.st_blocks * 512);
  }
  EXPECT_THAT(taken, testing::ElementsAre(0, kHugePageBytes, kHugePageBytes, 0));
  Data(*region)[kHugePageBytes] = 'w';
  WL_ASSERT_OK(region->MakeResident(0, 4 * kHugePageBytes, fallbacks));
  ExpectResident(*region);
  EXPECT_EQ(Data(*region)[kHugePageBytes], 'w');
}

TEST_F(SharedHostRegionTest, ReadersCannotWrite) { ExpectReadersCannotWrite(); }

TEST_F(SharedHostRegionTest, ReadersCannotWriteOnAKernelWithOnlyTheOlderSeal) {
  WithRefusals({{SYS_fcntl, kSealFutureWrite | F_SEAL_SEAL}},
               [&] { EXPECT_NE(ExpectReadersCannotWrite() & F_SEAL_WRITE, 0); });
}

TEST_F(SharedHostRegionTest, AnOwnerCannotTakePagesAway) {
  WL_ASSERT_OK_AND_ASSIGN(const auto region, Allocate());
  WL_ASSERT_OK_AND_ASSIGN(const auto shared, region->Export(Access::kWrite));
  const int fd = shared[0].fd.get();
  EXPECT_EQ(ftruncate(fd, 0), -1);
  EXPECT_EQ(ftruncate(fd, 2 * kBytes), -1);
  Data(*region)[kBytes - 1] = 1;
  ASSERT_EQ(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, kBytes), 0);
  EXPECT_EQ(Data(*region)[kBytes - 1], 0);
  // What can no longer be sealed must not pass for read-only.
  ASSERT_EQ(fcntl(fd, F_ADD_SEALS, F_SEAL_SEAL), 0);
  EXPECT_THAT(region->Export(Access::kRead), IsError(StatusCode::kInternal, "cpu:0: cannot seal"));
}

TEST_F(SharedHostRegionTest, ImportsOnlyWhatCannotLosePages) {
  const Descriptor file(memfd_create("test", MFD_ALLOW_SEALING));
  ASSERT_EQ(ftruncate(file.get(), kBytes), 0);
  const auto refused = IsError(StatusCode::kInternal, "not sealed shared memory");
  EXPECT_THAT(Import(file.get(), Access::kRead), refused);
  ASSERT_EQ(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK), 0);
  EXPECT_THAT(Import(file.get(), Access::kRead, kBytes + kPageBytes), refused);
  WL_EXPECT_OK(Import(file.get(), Access::kRead));
}

TEST_F(SharedHostRegionTest, AnImporterGetsHugePagesUnlessAFallbackIsNoted) {
  WL_ASSERT_OK_AND_ASSIGN(const auto region, Allocate());
  ExpectResident(*region);
  if (!fallbacks.notes().empty()) GTEST_SKIP() << fallbacks.notes()[0];
  WL_ASSERT_OK_AND_ASSIGN(const auto shared, region->Export(Access::kRead));
  WL_ASSERT_OK_AND_ASSIGN(const auto reader, Import(shared[0].fd.get(), Access::kRead));
  EXPECT_EQ(Data(*reader)[0] + Data(*reader)[kHugePageBytes], 0);
  std::ifstream maps("/proc/self/smaps");
  const std::string start = absl::StrCat(absl::Hex(reader->address()), "-");
  std::string line;
  while (std::getline(maps, line) && !line.starts_with(start)) continue;
  while (std::getline(maps, line) && !line.starts_with("ShmemPmdMapped")) continue;
  EXPECT_THAT(line, HasSubstr(" 4096 kB"));
}

TEST_F(SharedHostRegionTest, IsResidentInSmallPagesOnAnOlderKernel) {
  WithRefusals({{SYS_madvise, kCollapse}, {SYS_madvise, kPopulateWrite}}, [&] {
    WL_ASSERT_OK_AND_ASSIGN(const auto region, Allocate({kBytes, kBytes}));
    ExpectResident(*region);
  });
  EXPECT_THAT(fallbacks.notes(), ElementsAre(HasSubstr("huge pages refused (MADV_COLLAPSE"),
                                             HasSubstr("no multiple of 2 MiB")));
}

TEST_F(SharedHostRegionTest, RunningOutIsAnError) {
  WithRefusals({{SYS_madvise, kPopulateWrite, ENOMEM}}, [&] {
    EXPECT_THAT(Allocate(), IsError(StatusCode::kResourceExhausted, "cpu:0: cannot get pages"));
  });
  const auto with_limit = [&](auto resource, rlim_t value) {
    rlimit before{};
    getrlimit(resource, &before);
    const rlimit lower = {value, before.rlim_max};
    setrlimit(resource, &lower);
    absl::Status status = Allocate(std::vector(100, 2 * kPageBytes)).status();
    setrlimit(resource, &before);
    return status;
  };
  EXPECT_THAT(with_limit(RLIMIT_NOFILE, 50), IsError(StatusCode::kResourceExhausted, "open files"));
  EXPECT_THAT(with_limit(RLIMIT_FSIZE, kPageBytes),
              IsError(StatusCode::kResourceExhausted, "ulimit -f"));
}

}  // namespace
}  // namespace weightlift
