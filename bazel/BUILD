exports_files(["uninstrumented_abi.h"])
