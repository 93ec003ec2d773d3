//! The parts of JNI that the agent uses.

use alloc::ffi::CString;
use alloc::vec::Vec;
use core::ffi::{CStr, c_void};
use core::ptr::{NonNull, null_mut};
use core::sync::atomic::{AtomicPtr, Ordering};

use jni_sys::{
    _jobject, JNI_VERSION_1_8, JNI_VERSION_21, JNIEnv, JNINativeMethod, JavaVM, JavaVMAttachArgs, jfieldID,
    jmethodID, jobject, jvalue,
};

pub static MACHINE: AtomicPtr<JavaVM> = AtomicPtr::new(null_mut());

/// The current thread's.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Env(*mut JNIEnv);

/// A reference that is valid until its frame ends, or for ever if it has been made global.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Object(NonNull<_jobject>);

// SAFETY: only global references are shared.
unsafe impl Send for Object {}
// SAFETY: likewise.
unsafe impl Sync for Object {}

/// A field or a method. It is valid while its class is loaded.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Id(pub usize);

pub struct Weak(Object);

/// It keeps its object alive.
pub struct Strong(Object);

/// What a field or an element holds. A number is extended to a word, and a float is a double's bits.
#[derive(Clone, Copy)]
pub enum Slot {
    Number(u8, u64),
    Reference(Option<Object>),
}

macro_rules! call {
    ($env:expr, $version:ident.$name:ident($($argument:expr),*)) => {{
        // SAFETY: the environment is this thread's, and the references and ids came from its JVM.
        unsafe { ((**$env.0).$version.$name)($env.0, $($argument),*) }
    }};
}

impl Object {
    pub fn new(raw: jobject) -> Option<Self> {
        NonNull::new(raw).map(Self)
    }

    pub fn raw(self) -> jobject {
        self.0.as_ptr()
    }
}

/// An interface of the JVM, by its version number.
pub fn interface(version: i32) -> Option<*mut c_void> {
    let (machine, mut found) = (MACHINE.load(Ordering::Acquire), null_mut());
    // SAFETY: the agent stores the JVM's pointer before anything else.
    (unsafe { ((**machine).v1_2.GetEnv)(machine, &raw mut found, version) } == 0).then_some(found)
}

/// Runs `work` with this thread as a daemon of the JVM.
pub fn as_java_thread(work: impl FnOnce(Env)) {
    let (machine, mut env) = (MACHINE.load(Ordering::Acquire), null_mut());
    let mut arguments = JavaVMAttachArgs {
        version: JNI_VERSION_1_8,
        name: c"pltrace".as_ptr().cast_mut(),
        group: null_mut(),
    };
    // SAFETY: the arguments outlive the call, and the environment is not used after the thread has left.
    unsafe {
        if ((**machine).v1_4.AttachCurrentThreadAsDaemon)(machine, &raw mut env, (&raw mut arguments).cast())
            == 0
        {
            work(Env(env.cast()));
            ((**machine).v1_1.DetachCurrentThread)(machine);
        }
    }
}

impl Env {
    /// Frees the references that `work` makes.
    pub fn frame<T>(self, work: impl FnOnce() -> T) -> T {
        // The number allocates nothing. `-Xcheck:jni` warns of references beyond it.
        let is_pushed = call!(self, v1_2.PushLocalFrame(1 << 16)) == 0;
        self.has_failed();
        let result = work();
        if is_pushed {
            call!(self, v1_2.PopLocalFrame(null_mut()));
        }
        result
    }

    /// Also clears the exception, which the program must never see.
    fn has_failed(self) -> bool {
        let has_failed = call!(self, v1_2.ExceptionCheck());
        if has_failed {
            call!(self, v1_1.ExceptionClear());
        }
        has_failed
    }

    fn checked(self, result: jobject) -> Option<Object> {
        if self.has_failed() { None } else { Object::new(result) }
    }

    pub fn delete(self, local: Object) {
        call!(self, v1_1.DeleteLocalRef(local.raw()));
    }

    pub fn global(self, object: Object) -> Option<Object> {
        self.checked(call!(self, v1_1.NewGlobalRef(object.raw())))
    }

    pub fn weak(self, object: Object) -> Option<Weak> {
        self.checked(call!(self, v1_2.NewWeakGlobalRef(object.raw()))).map(Weak)
    }

    pub fn upgrade(self, weak: &Weak) -> Option<Object> {
        Object::new(call!(self, v1_2.NewLocalRef(weak.0.raw())))
    }

    pub fn is_same(self, weak: &Weak, object: Object) -> bool {
        call!(self, v1_1.IsSameObject(weak.0.raw(), object.raw()))
    }

    pub fn is_instance(self, object: Object, class: Object) -> bool {
        call!(self, v1_1.IsInstanceOf(object.raw(), class.raw()))
    }

    pub fn is_instance_of_weak(self, object: Object, class: &Weak) -> bool {
        self.upgrade(class).is_some_and(|class| (self.is_instance(object, class), self.delete(class)).0)
    }

    pub fn is_subtype(self, class: Object, of: Object) -> bool {
        call!(self, v1_1.IsAssignableFrom(class.raw(), of.raw()))
    }

    pub fn class_of(self, object: Object) -> Option<Object> {
        Object::new(call!(self, v1_1.GetObjectClass(object.raw())))
    }

    pub fn superclass(self, class: Object) -> Option<Object> {
        Object::new(call!(self, v1_1.GetSuperclass(class.raw())))
    }

    pub fn find_class(self, name: &str) -> Option<Object> {
        let name = CString::new(name).ok()?;
        self.checked(call!(self, v1_1.FindClass(name.as_ptr())))
    }

    /// In the JVM's own loader, with these native methods.
    pub fn define_class(self, bytes: &[u8], natives: &[(CString, CString, *const ())]) -> Option<Object> {
        let class = self.checked(call!(
            self,
            v1_1.DefineClass(core::ptr::null(), null_mut(), bytes.as_ptr().cast(), bytes.len() as i32)
        ))?;
        let native = |(name, signature, code): &(CString, CString, *const ())| JNINativeMethod {
            name: name.as_ptr().cast_mut(),
            signature: signature.as_ptr().cast_mut(),
            fnPtr: code.cast_mut().cast(),
        };
        let natives: Vec<_> = natives.iter().map(native).collect();
        call!(self, v1_1.RegisterNatives(class.raw(), natives.as_ptr(), natives.len() as i32));
        self.checked(class.raw())
    }

    pub fn field_id(self, class: Object, name: &CStr, descriptor: &CStr) -> Option<Id> {
        let id = call!(self, v1_1.GetFieldID(class.raw(), name.as_ptr(), descriptor.as_ptr()));
        (!self.has_failed()).then_some(Id(id as usize))
    }

    pub fn method_id(self, class: Object, name: &CStr, descriptor: &CStr, is_static: bool) -> Option<Id> {
        let id = match is_static {
            true => call!(self, v1_1.GetStaticMethodID(class.raw(), name.as_ptr(), descriptor.as_ptr())),
            false => call!(self, v1_1.GetMethodID(class.raw(), name.as_ptr(), descriptor.as_ptr())),
        };
        (!self.has_failed()).then_some(Id(id as usize))
    }

    /// The method takes nothing, and returns a reference.
    pub fn get(self, object: Object, method: Id) -> Option<Object> {
        self.checked(call!(
            self,
            v1_1.CallObjectMethodA(object.raw(), method.0 as jmethodID, core::ptr::null())
        ))
    }

    /// `method` is `Class.forName`. The class is not initialised.
    pub fn load_class(
        self,
        (class, method): (Object, Id),
        name: &str,
        loader: Option<Object>,
    ) -> Option<Object> {
        let name = CString::new(name.replace('/', ".")).ok()?;
        let name = self.checked(call!(self, v1_1.NewStringUTF(name.as_ptr())))?;
        let arguments = [
            jvalue { l: name.raw() },
            jvalue { z: false },
            jvalue { l: loader.map_or(null_mut(), Object::raw) },
        ];
        self.checked(call!(
            self,
            v1_1.CallStaticObjectMethodA(class.raw(), method.0 as jmethodID, arguments.as_ptr())
        ))
    }

    /// `letter` is that of the field's type. A static field's holder is its class.
    pub fn field(self, holder: Object, field: Id, letter: u8, is_static: bool) -> Slot {
        let (holder, field) = (holder.raw(), field.0 as jfieldID);
        macro_rules! get {
            ($own:ident, $shared:ident) => {
                if is_static {
                    call!(self, v1_1.$shared(holder, field))
                } else {
                    call!(self, v1_1.$own(holder, field))
                }
            };
        }
        let word = match letter {
            b'Z' => get!(GetBooleanField, GetStaticBooleanField) as u64,
            b'B' => get!(GetByteField, GetStaticByteField) as u64,
            b'C' => get!(GetCharField, GetStaticCharField) as u64,
            b'S' => get!(GetShortField, GetStaticShortField) as u64,
            b'I' => get!(GetIntField, GetStaticIntField) as u64,
            b'J' => get!(GetLongField, GetStaticLongField) as u64,
            b'F' => f64::from(get!(GetFloatField, GetStaticFloatField)).to_bits(),
            b'D' => get!(GetDoubleField, GetStaticDoubleField).to_bits(),
            _ => return Slot::Reference(Object::new(get!(GetObjectField, GetStaticObjectField))),
        };
        Slot::Number(letter, word)
    }

    pub fn length(self, array: Object) -> u32 {
        call!(self, v1_1.GetArrayLength(array.raw())) as u32
    }

    /// `letter` is that of the elements, and the position is within the array.
    pub fn element(self, array: Object, position: u32, letter: u8) -> Slot {
        macro_rules! get {
            ($name:ident, $zero:expr) => {{
                let mut element = $zero;
                call!(self, v1_1.$name(array.raw(), position as i32, 1, &raw mut element));
                element
            }};
        }
        let slot = match letter {
            b'Z' => Slot::Number(letter, get!(GetBooleanArrayRegion, false) as u64),
            b'B' => Slot::Number(letter, get!(GetByteArrayRegion, 0) as u64),
            b'C' => Slot::Number(letter, get!(GetCharArrayRegion, 0) as u64),
            b'S' => Slot::Number(letter, get!(GetShortArrayRegion, 0) as u64),
            b'I' => Slot::Number(letter, get!(GetIntArrayRegion, 0) as u64),
            b'J' => Slot::Number(letter, get!(GetLongArrayRegion, 0) as u64),
            b'F' => Slot::Number(letter, f64::from(get!(GetFloatArrayRegion, 0.0)).to_bits()),
            b'D' => Slot::Number(letter, get!(GetDoubleArrayRegion, 0.0).to_bits()),
            _ => Slot::Reference(Object::new(call!(
                self,
                v1_1.GetObjectArrayElement(array.raw(), position as i32)
            ))),
        };
        self.has_failed();
        slot
    }

    /// Replaces `units`, unless the string has more than `limit`.
    pub fn text(self, string: Object, units: &mut Vec<u16>, limit: usize) -> bool {
        let length = call!(self, v1_1.GetStringLength(string.raw()));
        if length as usize <= limit {
            units.resize(length as usize, 0);
            call!(self, v1_2.GetStringRegion(string.raw(), 0, length, units.as_mut_ptr()));
        }
        length as usize <= limit
    }

    pub fn strong(self, object: Object) -> Option<Strong> {
        self.global(object).map(Strong)
    }

    pub fn local(self, strong: &Strong) -> Option<Object> {
        Object::new(call!(self, v1_2.NewLocalRef(strong.0.raw())))
    }

    pub fn new_string(self, text: &str) -> Option<Object> {
        let units = Vec::from_iter(text.encode_utf16());
        self.checked(call!(self, v1_1.NewString(units.as_ptr(), units.len() as i32)))
    }

    /// Clears the exception that is pending, and fails with it.
    fn caught<T>(self, result: T) -> Result<T, Object> {
        Object::new(call!(self, v1_1.ExceptionOccurred()))
            .map_or(Ok(result), |thrown| Err((self.has_failed(), thrown).1))
    }

    pub fn throw(self, exception: Object) {
        call!(self, v1_1.Throw(exception.raw()));
    }

    pub fn define_in(self, loader: Option<Object>, bytes: &[u8]) -> Result<Option<Object>, Object> {
        let loader = loader.map_or(null_mut(), Object::raw);
        self.caught(Object::new(call!(
            self,
            v1_1.DefineClass(core::ptr::null(), loader, bytes.as_ptr().cast(), bytes.len() as i32)
        )))
    }

    /// The arguments must have the constructor's types.
    pub fn construct(
        self,
        class: Object,
        constructor: Id,
        arguments: &[Slot],
    ) -> Result<Option<Object>, Object> {
        let arguments = Vec::from_iter(arguments.iter().map(Slot::raw));
        self.caught(Object::new(call!(
            self,
            v1_1.NewObjectA(class.raw(), constructor.0 as jmethodID, arguments.as_ptr())
        )))
    }

    /// The arguments must have the method's types, and `letter` be that of its result. A static one's holder is its class.
    pub fn invoke(
        self,
        holder: Object,
        (method, is_static): (Id, bool),
        letter: u8,
        arguments: &[Slot],
    ) -> Result<Slot, Object> {
        let (holder, method, arguments) =
            (holder.raw(), method.0 as jmethodID, Vec::from_iter(arguments.iter().map(Slot::raw)));
        macro_rules! get {
            ($own:ident, $shared:ident) => {
                if is_static {
                    call!(self, v1_1.$shared(holder, method, arguments.as_ptr()))
                } else {
                    call!(self, v1_1.$own(holder, method, arguments.as_ptr()))
                }
            };
        }
        let word = match letter {
            b'Z' => get!(CallBooleanMethodA, CallStaticBooleanMethodA) as u64,
            b'B' => get!(CallByteMethodA, CallStaticByteMethodA) as u64,
            b'C' => get!(CallCharMethodA, CallStaticCharMethodA) as u64,
            b'S' => get!(CallShortMethodA, CallStaticShortMethodA) as u64,
            b'I' => get!(CallIntMethodA, CallStaticIntMethodA) as u64,
            b'J' => get!(CallLongMethodA, CallStaticLongMethodA) as u64,
            b'F' => f64::from(get!(CallFloatMethodA, CallStaticFloatMethodA)).to_bits(),
            b'D' => get!(CallDoubleMethodA, CallStaticDoubleMethodA).to_bits(),
            b'V' => {
                return self.caught((get!(CallVoidMethodA, CallStaticVoidMethodA), Slot::Reference(None)).1);
            }
            _ => {
                return self
                    .caught(Slot::Reference(Object::new(get!(CallObjectMethodA, CallStaticObjectMethodA))));
            }
        };
        self.caught(Slot::Number(letter, word))
    }

    /// The value must have the field's type.
    pub fn set_field(self, holder: Object, (field, is_static): (Id, bool), value: Slot) {
        let (holder, field) = (holder.raw(), field.0 as jfieldID);
        macro_rules! set {
            ($own:ident, $shared:ident, $value:expr) => {{
                let value = $value;
                if is_static {
                    call!(self, v1_1.$shared(holder, field, value))
                } else {
                    call!(self, v1_1.$own(holder, field, value))
                }
            }};
        }
        match value {
            Slot::Number(b'Z', word) => set!(SetBooleanField, SetStaticBooleanField, word != 0),
            Slot::Number(b'B', word) => set!(SetByteField, SetStaticByteField, word as i8),
            Slot::Number(b'C', word) => set!(SetCharField, SetStaticCharField, word as u16),
            Slot::Number(b'S', word) => set!(SetShortField, SetStaticShortField, word as i16),
            Slot::Number(b'I', word) => set!(SetIntField, SetStaticIntField, word as i32),
            Slot::Number(b'F', word) => set!(SetFloatField, SetStaticFloatField, f64::from_bits(word) as f32),
            Slot::Number(b'D', word) => set!(SetDoubleField, SetStaticDoubleField, f64::from_bits(word)),
            Slot::Number(_, word) => set!(SetLongField, SetStaticLongField, word as i64),
            Slot::Reference(object) => {
                set!(SetObjectField, SetStaticObjectField, object.map_or(null_mut(), Object::raw))
            }
        }
    }

    pub fn is_virtual_thread(self, thread: Object) -> bool {
        call!(self, v1_1.GetVersion()) >= JNI_VERSION_21 && call!(self, v24.IsVirtualThread(thread.raw()))
    }
}

impl Slot {
    /// A narrower integer is the low bytes of a long.
    fn raw(&self) -> jvalue {
        match *self {
            Self::Number(b'F', word) => jvalue { f: f64::from_bits(word) as f32 },
            Self::Number(_, word) => jvalue { j: word as i64 },
            Self::Reference(object) => jvalue { l: object.map_or(null_mut(), Object::raw) },
        }
    }
}

impl Drop for Strong {
    fn drop(&mut self) {
        if let Some(env) = interface(JNI_VERSION_1_8).map(|env| Env(env.cast())) {
            call!(env, v1_1.DeleteGlobalRef(self.0.raw()));
        }
    }
}

impl Drop for Weak {
    fn drop(&mut self) {
        if let Some(env) = interface(JNI_VERSION_1_8).map(|env| Env(env.cast())) {
            call!(env, v1_2.DeleteWeakGlobalRef(self.0.raw()));
        }
    }
}
