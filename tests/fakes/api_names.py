"""The TensorRT and CUDA API names that tassel-edge uses, relative to each module.

test_real_bindings.py checks these lists against the real bindings and against the source code.
"""

# In TensorRT 10, TensorRT 11 and TensorRT-RTX.
TENSORRT_NAMES = frozenset(
    {
        "__version__",
        "__version__.split",
        "Builder",
        "Builder.build_serialized_network",
        "Builder.create_builder_config",
        "Builder.create_network",
        "Builder.create_optimization_profile",
        "IBuilderConfig.add_optimization_profile",
        "IBuilderConfig.create_timing_cache",
        "IBuilderConfig.progress_monitor",
        "IBuilderConfig.set_memory_pool_limit",
        "IBuilderConfig.set_timing_cache",
        "ICudaEngine.create_execution_context",
        "ICudaEngine.get_tensor_profile_shape",
        "ICudaEngine.get_tensor_shape",
        "IExecutionContext.execute_async_v3",
        "IExecutionContext.get_tensor_shape",
        "IExecutionContext.set_input_shape",
        "IExecutionContext.set_tensor_address",
        "ILogger",
        "ILogger.Severity",
        "ILogger.Severity.ERROR",
        "INetworkDefinition.get_input",
        "INetworkDefinition.name",
        "IOptimizationProfile.set_shape",
        "IProgressMonitor",
        "IProgressMonitor.phase_start",
        "IProgressMonitor.step_complete",
        "ITensor.shape",
        "ITimingCache.serialize",
        "MemoryPoolType",
        "MemoryPoolType.WORKSPACE",
        "NetworkDefinitionCreationFlag",
        "NetworkDefinitionCreationFlag.STRONGLY_TYPED",
        "OnnxParser",
        "OnnxParser.get_error",
        "OnnxParser.num_errors",
        "OnnxParser.parse",
        "ParserError.desc",
        "ParserError.node_name",
        "ParserError.node_operator",
        "Runtime",
        "Runtime.deserialize_cuda_engine",
    }
)

# Used only with TensorRT-RTX.
TENSORRT_RTX_NAMES = frozenset(
    {
        "ComputeCapability",
        "CudaGraphStrategy",
        "CudaGraphStrategy.WHOLE_GRAPH_CAPTURE",
        "IBuilderConfig.num_compute_capabilities",
        "IBuilderConfig.set_compute_capability",
        "ICudaEngine.create_runtime_config",
        "IRuntimeCache.deserialize",
        "IRuntimeCache.serialize",
        "IRuntimeConfig.create_runtime_cache",
        "IRuntimeConfig.cuda_graph_strategy",
        "IRuntimeConfig.set_runtime_cache",
    }
)

# In cuda.bindings.driver.
CUDA_BINDINGS_NAMES = frozenset(
    {
        "CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
        "CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
        "CUresult.CUDA_SUCCESS",
        "CUstream_flags.CU_STREAM_NON_BLOCKING",
        "CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL",
        "cuCtxPopCurrent",
        "cuCtxPushCurrent",
        "cuDeviceGet",
        "cuDeviceGetAttribute",
        "cuDeviceGetName",
        "cuDevicePrimaryCtxRelease",
        "cuDevicePrimaryCtxRetain",
        "cuEventCreate",
        "cuEventDestroy",
        "cuEventElapsedTime",
        "cuEventRecord",
        "cuGraphDestroy",
        "cuGraphExecDestroy",
        "cuGraphInstantiate",
        "cuGraphLaunch",
        "cuInit",
        "cuMemAlloc",
        "cuMemcpyDtoHAsync",
        "cuMemcpyHtoDAsync",
        "cuMemFree",
        "cuMemFreeHost",
        "cuMemHostAlloc",
        "cuStreamBeginCapture",
        "cuStreamCreate",
        "cuStreamDestroy",
        "cuStreamEndCapture",
        "cuStreamSynchronize",
    }
)

# In pycuda.driver.
PYCUDA_NAMES = frozenset(
    {
        "Context.get_current",
        "Context.get_device",
        "Context.pop",
        "Context.push",
        "Device.compute_capability",
        "Device.name",
        "Device.retain_primary_context",
        "DeviceAllocation.free",
        "Error",
        "Event.record",
        "Event.time_since",
        "Stream.handle",
        "Stream.synchronize",
        "init",
        "mem_alloc",
        "memcpy_dtoh_async",
        "memcpy_htod_async",
        "pagelocked_empty",
    }
)
