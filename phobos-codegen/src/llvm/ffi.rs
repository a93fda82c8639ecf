//! The part of LLVM's C API that takes a module to PTX. mlir-sys links it.

use std::ffi::{c_char, c_int, c_uint, c_void};

/// Any of LLVM's opaque references.
pub type Ref = *mut c_void;

pub const FUNCTION_ATTRIBUTE: c_uint = !0;
pub const SEVERITY_ERROR: c_int = 0;
pub const AGGRESSIVE: c_int = 3;
pub const DEFAULT_MODEL: c_int = 0;
pub const ASSEMBLY_FILE: c_int = 0;

unsafe extern "C" {
    pub fn registerPhobosTranslations(registry: mlir_sys::MlirDialectRegistry);

    pub fn LLVMInitializeNVPTXTargetInfo();
    pub fn LLVMInitializeNVPTXTarget();
    pub fn LLVMInitializeNVPTXTargetMC();
    pub fn LLVMInitializeNVPTXAsmPrinter();
    pub fn LLVMParseCommandLineOptions(count: c_int, words: *const *const c_char, overview: *const c_char);
    pub fn LLVMInstallFatalErrorHandler(handler: extern "C" fn(*const c_char));

    pub fn LLVMContextCreate() -> Ref;
    pub fn LLVMContextDispose(context: Ref);
    pub fn LLVMContextSetDiagnosticHandler(context: Ref, handler: extern "C" fn(Ref, Ref), data: Ref);
    pub fn LLVMGetDiagInfoSeverity(diagnostic: Ref) -> c_int;
    pub fn LLVMGetDiagInfoDescription(diagnostic: Ref) -> *mut c_char;
    pub fn LLVMDisposeMessage(message: *mut c_char);
    pub fn LLVMConsumeError(error: Ref);

    pub fn LLVMDisposeModule(module: Ref);
    pub fn LLVMSetTarget(module: Ref, triple: *const c_char);
    pub fn LLVMSetModuleDataLayout(module: Ref, layout: Ref);
    pub fn LLVMGetFirstFunction(module: Ref) -> Ref;
    pub fn LLVMGetNextFunction(function: Ref) -> Ref;
    pub fn LLVMGetFirstBasicBlock(function: Ref) -> Ref;
    pub fn LLVMGetNextBasicBlock(block: Ref) -> Ref;
    pub fn LLVMGetFirstInstruction(block: Ref) -> Ref;
    pub fn LLVMGetNextInstruction(instruction: Ref) -> Ref;
    pub fn LLVMIsACallInst(value: Ref) -> Ref;
    pub fn LLVMGetCalledValue(call: Ref) -> Ref;
    pub fn LLVMIsAInlineAsm(value: Ref) -> Ref;
    pub fn LLVMGetInlineAsmAsmString(asm: Ref, length: *mut usize) -> *const u8;
    pub fn LLVMGetInlineAsmHasSideEffects(asm: Ref) -> c_int;
    pub fn LLVMGetEnumAttributeKindForName(name: *const u8, length: usize) -> c_uint;
    pub fn LLVMCreateEnumAttribute(context: Ref, kind: c_uint, value: u64) -> Ref;
    pub fn LLVMAddCallSiteAttribute(call: Ref, index: c_uint, attribute: Ref);

    pub fn LLVMGetTargetFromTriple(triple: *const c_char, target: *mut Ref, error: *mut *mut c_char)
    -> c_int;
    pub fn LLVMCreateTargetMachine(
        target: Ref,
        triple: *const c_char,
        cpu: *const c_char,
        features: *const c_char,
        level: c_int,
        relocation_model: c_int,
        code_model: c_int,
    ) -> Ref;
    pub fn LLVMDisposeTargetMachine(machine: Ref);
    pub fn LLVMCreateTargetDataLayout(machine: Ref) -> Ref;
    pub fn LLVMDisposeTargetData(layout: Ref);
    pub fn LLVMCreatePassBuilderOptions() -> Ref;
    pub fn LLVMPassBuilderOptionsSetLoopVectorization(options: Ref, on: c_int);
    pub fn LLVMPassBuilderOptionsSetLoopInterleaving(options: Ref, on: c_int);
    pub fn LLVMDisposePassBuilderOptions(options: Ref);
    pub fn LLVMRunPasses(module: Ref, passes: *const c_char, machine: Ref, options: Ref) -> Ref;
    pub fn LLVMTargetMachineEmitToMemoryBuffer(
        machine: Ref,
        module: Ref,
        file_type: c_int,
        error: *mut *mut c_char,
        buffer: *mut Ref,
    ) -> c_int;
    pub fn LLVMGetBufferStart(buffer: Ref) -> *const u8;
    pub fn LLVMGetBufferSize(buffer: Ref) -> usize;
    pub fn LLVMDisposeMemoryBuffer(buffer: Ref);
}
