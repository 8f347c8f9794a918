// Its first argument picks what it does.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

__global__ void reverse(int* values, bool has_barrier) {
  __shared__ int tile[WIDTH];
  tile[threadIdx.x] = threadIdx.x;
  if (has_barrier) __syncthreads();
  values[threadIdx.x] = tile[WIDTH - 1 - threadIdx.x];
  if (threadIdx.x == 0) printf("from the kernel\n");
}

__global__ void count(int* total) { *total += blockIdx.x; }

__global__ void spin(int* values) {
  for (unsigned n = 1; n != values[0] + 1000000; n += values[63] + 1) __nanosleep(n);
}

int main(int argc, char** argv) {
  std::string task = argc > 1 ? argv[1] : "";
  int *values, first = 0;
  for (int n = 1; n < argc; n++) printf("[%s]", argv[n]);
  puts("");
  cudaMalloc(&values, WIDTH * sizeof(int));
  reverse<<<1, WIDTH>>>(values, task != "race");
  if (task == "global-race") count<<<4, 1>>>(values + 1);
  cudaMemcpy(&first, values, sizeof first, cudaMemcpyDeviceToHost);
  printf("first is %d\n", first);
  if (task == "crash") *(volatile int*)(size_t)(first - WIDTH + 1) = 0;
  if (task == "texture") cudaDestroyTextureObject(0);
  if (task == "huge") cudaMalloc(&values, 70ull << 30), cudaMemset(values, 0, 70ull << 30);
  if (task == "long") spin<<<1 << 24, 32>>>(values);
  if (task == "wait") printf("%d\n", getpid()), fflush(stdout), pause();
  return task == "fail" ? 3 : 0;
}
