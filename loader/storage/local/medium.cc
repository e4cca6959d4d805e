#include "loader/storage/local/medium.h"

#include <linux/magic.h>
#include <sys/vfs.h>

namespace weightlift {

Medium MediumOf(int fd) {
  struct statfs system{};
  if (fstatfs(fd, &system) != 0) return Medium::kDisk;
  switch (static_cast<uint32_t>(system.f_type)) {
    case TMPFS_MAGIC:
    case RAMFS_MAGIC:
      return Medium::kMemory;
    case 0x65735546:  // Also virtiofs.
      return Medium::kFuse;
    case NFS_SUPER_MAGIC:
    case V9FS_MAGIC:
    case AFS_SUPER_MAGIC:
    case AFS_FS_MAGIC:
    case OCFS2_SUPER_MAGIC:
    case 0xff534d42:  // CIFS
    case 0xfe534d42:  // SMB2
    case 0x00c36400:  // CephFS
    case 0x0bd00bd0:  // Lustre
    case 0x47504653:  // GPFS
    case 0x19830326:  // BeeGFS
    case 0x18031977:  // WekaFS
    case 0xaad7aaea:  // PanFS
    case 0x01161970:  // GFS2
    case 0x20030528:  // OrangeFS
      return Medium::kNetwork;
    default:
      return Medium::kDisk;
  }
}

bool IsOnOverlay(int fd) {
  struct statfs system{};
  return fstatfs(fd, &system) == 0 && system.f_type == OVERLAYFS_SUPER_MAGIC;
}

}  // namespace weightlift
