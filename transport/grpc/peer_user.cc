#include "transport/grpc/peer_user.h"

#include <arpa/inet.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "base/descriptor.h"
#include "base/small_file.h"

namespace weightlift {
namespace {

// One end of a connection. An IPv4 address is mapped into IPv6.
struct SocketEnd {
  static std::optional<SocketEnd> Of(const NetworkAddress& address) {
    SocketEnd end{.ip = {0, 0, htonl(0xFFFF), 0}, .port = address.port};
    if (inet_pton(AF_INET, address.host.c_str(), &end.ip[3]) == 1) return end;
    if (inet_pton(AF_INET6, address.host.c_str(), end.ip.data()) == 1) return end;
    return std::nullopt;
  }

  bool is_v4() const { return ip[0] == 0 && ip[1] == 0 && ip[2] == htonl(0xFFFF); }

  // As /proc/net/tcp spells it, or /proc/net/tcp6.
  std::string Spelled(bool as_v4) const {
    if (as_v4) return absl::StrFormat("%08X:%04X", ip[3], port);
    return absl::StrFormat("%08X%08X%08X%08X:%04X", ip[0], ip[1], ip[2], ip[3], port);
  }

  std::array<uint32_t, 4> ip{};
  uint16_t port = 0;
};

// Both tables give root as the user of a socket that no process holds. Such a socket has no inode.

std::optional<uid_t> AskSockDiag(const SocketEnd& own, const SocketEnd& peer) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{};
  request.header = {.nlmsg_len = sizeof(request),
                    .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                    .nlmsg_flags = NLM_F_REQUEST};
  request.body.sdiag_family = peer.is_v4() ? AF_INET : AF_INET6;
  request.body.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = request.body.id;
  id.idiag_sport = htons(peer.port);
  id.idiag_dport = htons(own.port);
  const size_t first = peer.is_v4() ? 3 : 0;
  std::memcpy(id.idiag_src, &peer.ip[first], (4 - first) * sizeof(uint32_t));
  std::memcpy(id.idiag_dst, &own.ip[first], (4 - first) * sizeof(uint32_t));
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  const Descriptor kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  // The kernel has answered by the time that send returns.
  if (send(kernel.get(), &request, sizeof(request), 0) != sizeof(request) ||
      recv(kernel.get(), &reply, sizeof(reply), MSG_DONTWAIT) != sizeof(reply) ||
      reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    return std::nullopt;
  }
  // Where there is no such connection, the answer is about a listener on that port.
  if (reply.body.id.idiag_dport != id.idiag_dport || reply.body.idiag_inode == 0) {
    return std::nullopt;
  }
  return reply.body.idiag_uid;
}

std::optional<uid_t> ReadProcNet(const SocketEnd& own, const SocketEnd& peer, bool as_v4) {
  enum Column : uint8_t { kLocal = 1, kRemote = 2, kUser = 7, kInode = 9 };
  const std::string local = peer.Spelled(as_v4);
  const std::string remote = own.Spelled(as_v4);
  std::ifstream table(as_v4 ? "/proc/net/tcp" : "/proc/net/tcp6");
  for (std::string line; std::getline(table, line);) {
    const std::vector<std::string_view> row = absl::StrSplit(line, ' ', absl::SkipEmpty());
    uid_t user = 0;
    if (row.size() > kInode && row[kLocal] == local && row[kRemote] == remote &&
        row[kInode] != "0" && absl::SimpleAtoi(row[kUser], &user)) {
      return user;
    }
  }
  return std::nullopt;
}

// A user namespace shows all the users that it does not map as one, usually `nobody`.
bool StandsForUnmappedUsers(uid_t user) {
  uid_t overflow = 0;
  if (!absl::SimpleAtoi(ReadSmallFile("/proc/sys/kernel/overflowuid").value_or(""), &overflow)) {
    overflow = 65534;
  }
  constexpr std::string_view kAllUsers = "4294967295";
  return user == overflow &&
         !absl::StrContains(ReadSmallFile("/proc/self/uid_map").value_or(""), kAllUsers);
}

}  // namespace

std::optional<uid_t> PeerUser(const NetworkAddress& own, const NetworkAddress& peer,
                              SocketTable table) {
  const std::optional<SocketEnd> ours = SocketEnd::Of(own);
  const std::optional<SocketEnd> theirs = SocketEnd::Of(peer);
  if (!ours || !theirs || ours->is_v4() != theirs->is_v4()) return std::nullopt;
  std::optional<uid_t> user;
  if (table == SocketTable::kSockDiag) {
    user = AskSockDiag(*ours, *theirs);
  } else {
    // An IPv6 socket can have an IPv4 connection.
    user = ReadProcNet(*ours, *theirs, /*as_v4=*/false);
    if (!user && ours->is_v4()) user = ReadProcNet(*ours, *theirs, /*as_v4=*/true);
  }
  return user && StandsForUnmappedUsers(*user) ? std::nullopt : user;
}

std::optional<uid_t> PeerUser(const NetworkAddress& own, const NetworkAddress& peer) {
  const std::optional<uid_t> user = PeerUser(own, peer, SocketTable::kSockDiag);
  return user ? user : PeerUser(own, peer, SocketTable::kProcNet);
}

bool IsOwnUserOrRoot(uid_t user) { return user == 0 || user == geteuid(); }

}  // namespace weightlift
