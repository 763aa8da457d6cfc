// CUDA's IPC, as far as one process reads the memory of another. Every byte is an allocation of its own.
#include <cuda.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

namespace {

struct Handle {
  pid_t owner;
  CUdeviceptr address;
};

pid_t owner = 0;  // of the memory that this process has opened

}  // namespace

extern "C" {

CUresult cuDeviceGetPCIBusId(char* bus_id, int size, CUdevice device) {
  snprintf(bus_id, size, "0000:%02x:00.0", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetByPCIBusId(CUdevice* device, const char* bus_id) {
  return sscanf(bus_id, "0000:%x:", reinterpret_cast<unsigned*>(device)) == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  *start = address;
  *size = 1;
  return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* shared, CUdeviceptr address) {
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);  // or Yama would keep a child from reading
  const Handle handle{getpid(), address};
  memcpy(shared, &handle, sizeof handle);
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle shared, unsigned) {
  Handle handle;
  memcpy(&handle, &shared, sizeof handle);
  owner = handle.owner;
  *address = handle.address;
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  const iovec here{to, size}, there{reinterpret_cast<void*>(from), size};
  const ssize_t copied = process_vm_readv(owner ? owner : getpid(), &here, 1, &there, 1, 0);
  return copied == ssize_t(size) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // extern "C"
