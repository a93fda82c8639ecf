//! MLIR text to PTX, in process.
//!
//! LLVM ends the process on some errors. So each compile runs on a thread of its own, and the handler
//! of fatal errors reports to the caller and then parks that thread for ever.

mod ffi;

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::{Once, mpsc};
use std::{iter, slice, thread};

use melior::Context;
use melior::dialect::DialectRegistry;
use melior::ir::Module;
use phobos_ir::Chip;

use crate::WORKER_STACK_BYTES;
use crate::mlir::CONVERGENT_MARK;
use ffi::*;

type Outcome<T> = Result<T, String>;

const TRIPLE: &CStr = c"nvptx64-nvidia-cuda";

thread_local! {
    /// On a worker thread, where its outcome goes.
    static CALLER: RefCell<Option<mpsc::Sender<Outcome<String>>>> = const { RefCell::new(None) };
}

pub(crate) fn to_ptx(mlir: String, chip: Chip) -> Outcome<String> {
    initialize();
    let (sender, receiver) = mpsc::channel();
    let worker = thread::Builder::new().name("phobos-llvm".to_owned()).stack_size(WORKER_STACK_BYTES);
    let work = move || {
        CALLER.set(Some(sender));
        report(compile(&mlir, chip));
    };
    worker.spawn(work).map_err(|error| format!("cannot start a thread: {error}"))?;
    receiver.recv().map_err(|_| "the compiler's thread panicked".to_owned())?
}

/// Says whether this thread had a caller to report to.
fn report(outcome: Outcome<String>) -> bool {
    CALLER.take().is_some_and(|caller| caller.send(outcome).is_ok())
}

extern "C" fn on_fatal_error(message: *const c_char) {
    // SAFETY: LLVM passes a terminated string.
    let message = unsafe { CStr::from_ptr(message) }.to_string_lossy().into_owned();
    if report(Err(message)) {
        loop {
            thread::park();
        }
    }
}

extern "C" fn on_diagnostic(diagnostic: Ref, errors: Ref) {
    // SAFETY: `errors` is the cell that `compile` registered, and it outlives the context.
    unsafe {
        if LLVMGetDiagInfoSeverity(diagnostic) == SEVERITY_ERROR {
            let errors = &*errors.cast::<RefCell<Vec<String>>>();
            errors.borrow_mut().push(take_message(LLVMGetDiagInfoDescription(diagnostic)));
        }
    }
}

fn initialize() {
    static ONCE: Once = Once::new();
    // Short pointers keep shared addresses in 32 bits.
    let options = [c"phobos".as_ptr(), c"-nvptx-short-ptr".as_ptr()];
    // SAFETY: these change LLVM's globals once, before any worker starts.
    ONCE.call_once(|| unsafe {
        LLVMInitializeNVPTXTargetInfo();
        LLVMInitializeNVPTXTarget();
        LLVMInitializeNVPTXTargetMC();
        LLVMInitializeNVPTXAsmPrinter();
        LLVMParseCommandLineOptions(options.len() as _, options.as_ptr(), c"".as_ptr());
        LLVMInstallFatalErrorHandler(on_fatal_error);
    });
}

/// An LLVM object, with the function that frees it.
struct Owned(Ref, unsafe extern "C" fn(Ref));

impl Drop for Owned {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: each object is paired with its own destructor, and has no other owner.
            unsafe { self.1(self.0) }
        }
    }
}

fn compile(mlir: &str, chip: Chip) -> Outcome<String> {
    let errors = Rc::new(RefCell::new(Vec::new()));
    let registry = DialectRegistry::new();
    // SAFETY: the registry is alive.
    unsafe { registerPhobosTranslations(registry.to_raw()) };
    let context = Context::new_with_registry(&registry, false);
    context.load_all_available_dialects();
    let log = Rc::clone(&errors);
    context.attach_diagnostic_handler(move |diagnostic| {
        log.borrow_mut().push(format!("{}: {diagnostic}", diagnostic.location()));
        true
    });
    let failure = || errors.borrow().join("; ");
    let module = Module::parse(&context, mlir).ok_or_else(failure)?;

    // SAFETY: every reference is alive where it is used. The LLVM module is dropped before its
    // context, and the context before `errors`.
    let ptx = unsafe {
        let llvm = Owned(LLVMContextCreate(), LLVMContextDispose);
        LLVMContextSetDiagnosticHandler(llvm.0, on_diagnostic, Rc::as_ptr(&errors).cast_mut().cast());
        let translated = mlir_sys::mlirTranslateModuleToLLVMIR(module.as_operation().to_raw(), llvm.0.cast());
        let translated = Owned(translated.cast(), LLVMDisposeModule);
        if translated.0.is_null() {
            return Err(failure());
        }
        describe_assembly(llvm.0, translated.0);
        optimize_and_emit(translated.0, chip)?
    };
    if errors.borrow().is_empty() { Ok(ptx) } else { Err(failure()) }
}

/// Gives inline assembly the call attributes that MLIR cannot express.
///
/// # Safety
/// `module` is a live module of `context`.
unsafe fn describe_assembly(context: Ref, module: Ref) {
    type Step = unsafe extern "C" fn(Ref) -> Ref;
    // SAFETY: the walk only follows the module's own lists, and changes none of them.
    unsafe {
        let children = |parent: Ref, first: Step, next: Step| {
            let present = |child: Ref| (!child.is_null()).then_some(child);
            iter::successors(present(first(parent)), move |&child| present(next(child)))
        };
        let calls = children(module, LLVMGetFirstFunction, LLVMGetNextFunction)
            .flat_map(|function| children(function, LLVMGetFirstBasicBlock, LLVMGetNextBasicBlock))
            .flat_map(|block| children(block, LLVMGetFirstInstruction, LLVMGetNextInstruction))
            .filter(|&instruction| !LLVMIsACallInst(instruction).is_null());
        for call in calls {
            let asm = LLVMIsAInlineAsm(LLVMGetCalledValue(call));
            if asm.is_null() {
                continue;
            }
            let add = |name: &str| {
                let kind = LLVMGetEnumAttributeKindForName(name.as_ptr(), name.len());
                LLVMAddCallSiteAttribute(call, FUNCTION_ATTRIBUTE, LLVMCreateEnumAttribute(context, kind, 0));
            };
            add("nounwind");
            if LLVMGetInlineAsmHasSideEffects(asm) == 0 {
                // With the value 0, this is `memory(none)`.
                add("memory");
                add("willreturn");
            }
            let mut length = 0;
            let text = LLVMGetInlineAsmAsmString(asm, &mut length);
            if slice::from_raw_parts(text, length).ends_with(CONVERGENT_MARK.as_bytes()) {
                add("convergent");
            }
        }
    }
}

/// # Safety
/// `module` is a live module.
unsafe fn optimize_and_emit(module: Ref, chip: Chip) -> Outcome<String> {
    let (name, version) = chip.ptx_target();
    let terminated = |text: String| CString::new(text).map_err(|error| error.to_string());
    let (cpu, features) = (terminated(name.to_owned())?, terminated(format!("+ptx{version}"))?);
    let (mut target, mut message) = (null_mut(), null_mut());
    // SAFETY: each result is checked before it is used, and each object outlives its uses.
    unsafe {
        if LLVMGetTargetFromTriple(TRIPLE.as_ptr(), &mut target, &mut message) != 0 {
            return Err(take_message(message));
        }
        let (triple, cpu, features) = (TRIPLE.as_ptr(), cpu.as_ptr(), features.as_ptr());
        let machine =
            LLVMCreateTargetMachine(target, triple, cpu, features, AGGRESSIVE, DEFAULT_MODEL, DEFAULT_MODEL);
        let machine = Owned(machine, LLVMDisposeTargetMachine);
        let layout = Owned(LLVMCreateTargetDataLayout(machine.0), LLVMDisposeTargetData);
        LLVMSetTarget(module, triple);
        LLVMSetModuleDataLayout(module, layout.0);

        let options = Owned(LLVMCreatePassBuilderOptions(), LLVMDisposePassBuilderOptions);
        LLVMPassBuilderOptionsSetLoopVectorization(options.0, 0);
        LLVMPassBuilderOptionsSetLoopInterleaving(options.0, 0);
        let error =
            Owned(LLVMRunPasses(module, c"default<O3>".as_ptr(), machine.0, options.0), LLVMConsumeError);
        if !error.0.is_null() {
            return Err("LLVM refused its pass pipeline".to_owned());
        }

        let mut buffer = Owned(null_mut(), LLVMDisposeMemoryBuffer);
        if LLVMTargetMachineEmitToMemoryBuffer(machine.0, module, ASSEMBLY_FILE, &mut message, &mut buffer.0)
            != 0
        {
            return Err(take_message(message));
        }
        let text = slice::from_raw_parts(LLVMGetBufferStart(buffer.0), LLVMGetBufferSize(buffer.0));
        Ok(String::from_utf8_lossy(text).into_owned())
    }
}

/// # Safety
/// `message` is a string that LLVM has handed over.
unsafe fn take_message(message: *mut c_char) -> String {
    // SAFETY: it is terminated, and freed only here.
    unsafe {
        let text = CStr::from_ptr(message).to_string_lossy().into_owned();
        LLVMDisposeMessage(message);
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kernel(body: &str) -> String {
        format!("llvm.func @k() attributes {{nvvm.kernel}} {{\n{body}\nllvm.return\n}}")
    }

    #[test]
    fn a_fatal_error_reaches_the_caller_and_later_compiles_work() {
        let needs_sm_90 = kernel("nvvm.griddepcontrol wait");
        assert!(to_ptx(needs_sm_90.clone(), Chip::SM_75).unwrap_err().contains("Cannot select"));
        assert!(to_ptx(needs_sm_90, Chip::SM_90).unwrap().contains("griddepcontrol.wait"));
    }

    #[test]
    fn bad_text_and_bad_constraints_are_errors() {
        assert!(to_ptx(kernel("llvm.nonsense"), Chip::SM_80).unwrap_err().contains("llvm.nonsense"));
        let bad_constraint = kernel(r#"%0 = llvm.inline_asm has_side_effects "", "=y" : () -> i32"#);
        assert!(to_ptx(bad_constraint, Chip::SM_80).unwrap_err().contains("constraint"));
    }
}
