#pragma once

#include <memory>

#include "loader/device/device.h"

namespace weightlift {

// A device whose memory is this process's own. Its copies are done when Put returns.
std::unique_ptr<Device> NewHostDevice(DeviceInfo info);

}  // namespace weightlift
