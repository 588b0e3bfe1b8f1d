//! `api_group!`, which declares the typed controllers, handler functions and mocks of an API group.

/// Declares an API group in the current module: an `Interface` with a controller for each kind, and Go wrangler's
/// names for each.
///
/// ```
/// mod workloads {
///     use k8s_openapi::api::{apps::v1::{Deployment, DeploymentStatus}, core::v1::ConfigMap};
///
///     remuda_generic::api_group! {
///         deployment: Deployment { status: DeploymentStatus },
///         config_map: ConfigMap,
///     }
/// }
///
/// fn deployments(factory: &remuda_generic::SharedControllerFactory) -> workloads::DeploymentController {
///     workloads::new(factory).deployment()
/// }
/// ```
///
/// For `deployment: Deployment` it declares:
///
/// | Item | What it is |
/// |---|---|
/// | `Interface::deployment` | Gives the controller. `new(&factory)` makes a `GroupControllers`, which is the real `Interface`. |
/// | `DeploymentController`, `DeploymentClient`, `DeploymentCache` | An `Arc` of the trait that fits the scope. |
/// | `DeploymentHandler`, `DeploymentIndexer` | The boxed function types. |
/// | `new_deployment_controller`, `from_deployment_handler_to_handler`, `update_deployment_deep_copy_on_change` | The generic functions for this kind. |
/// | `MockInterface`, `MockDeploymentController`, `MockDeploymentClient`, `MockDeploymentCache` | With the `mock` feature. |
///
/// With `{ status: Type }`, for a kind that has a field `status: Option<Type>`, it adds
/// `register_deployment_status_handler`, `register_deployment_generating_handler`, `DeploymentStatusHandler` and
/// `DeploymentGeneratingHandler`.
///
/// If the entries follow `create only;`, as for token reviews, each kind gets only a client that can `create`, and its
/// mock.
#[macro_export]
macro_rules! api_group {
    (create only; $($name:ident: $kind:ident),+ $(,)?) => {
        $crate::__api_items!(@group CreateClientOf "client"; $($name: $kind),+);
        $crate::__private::paste! {$(
            #[doc = "Creates a [`" $kind "`], and returns it with the server's answer in its status."]
            pub type [<$kind Client>] = $crate::CreateClientOf<$kind>;
            $crate::__api_mocks!(@client $kind);
        )+}
    };
    ($($name:ident: $kind:ident $({ status: $status:ty $(,)? })?),+ $(,)?) => {
        // The compiler reports an error in a type before the errors that follow from it. A check in a body would come
        // last.
        $(const _: ::core::option::Option<$crate::__private::MustBeAKind<$kind>> = ::core::option::Option::None;)+

        $crate::__api_items!(@group ControllerOf "controller"; $($name: $kind),+);
        $($crate::__api_items!($name, $kind);)+
        $($($crate::__api_items!($name, $kind, $status);)?)+
        $($crate::__api_mocks!($kind);)+
    };
    ($($malformed:tt)*) => {
        ::core::compile_error!(
            "api_group! takes entries such as `config_map: ConfigMap,` or `deployment: Deployment { status: DeploymentStatus },`; \
             import each kind, since it must be a single name"
        );
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __api_items {
    (@group $handle:ident $noun:literal; $($name:ident: $kind:ident),+) => {
        /// The controllers of this API group.
        #[allow(dead_code)]
        pub trait Interface: ::core::marker::Send + ::core::marker::Sync {
            $(
                #[doc = concat!("The ", $noun, " of [`", stringify!($kind), "`].")]
                fn $name(&self) -> $crate::$handle<$kind>;
            )+
        }

        /// The [`Interface`] of a factory.
        ///
        /// A program links only the kinds that it asks this for. As a `dyn Interface`, it links all of the group's.
        pub struct GroupControllers($crate::SharedControllerFactory);

        // `#[inline]`, here and below, leaves a kind's code to be compiled by the crate that uses the kind.
        #[allow(dead_code)]
        impl GroupControllers {
            $(
                #[doc = concat!("The ", $noun, " of [`", stringify!($kind), "`].")]
                #[inline]
                pub fn $name(&self) -> $crate::$handle<$kind> {
                    self.0.controller::<$kind>()
                }
            )+
        }

        impl Interface for GroupControllers {
            $(
                #[inline]
                fn $name(&self) -> $crate::$handle<$kind> {
                    Self::$name(self)
                }
            )+
        }

        /// The group's controllers in `factory`. It starts no watch, and coerces to an `Arc<dyn Interface>`.
        pub fn new(factory: &$crate::SharedControllerFactory) -> ::std::sync::Arc<GroupControllers> {
            ::std::sync::Arc::new(GroupControllers(factory.clone()))
        }

        $crate::__api_mocks!(@group $handle; $($name: $kind),+);
    };

    ($name:ident, $kind:ident) => {
        $crate::__private::paste! {
            #[doc = "The client, cache, queue and handler chain of [`" $kind "`]."]
            #[allow(dead_code)]
            pub type [<$kind Controller>] = $crate::ControllerOf<$kind>;
            #[doc = "The requests for [`" $kind "`]. A controller coerces to it."]
            #[allow(dead_code)]
            pub type [<$kind Client>] = $crate::ClientOf<$kind>;
            #[doc = "The cache of [`" $kind "`]."]
            #[allow(dead_code)]
            pub type [<$kind Cache>] = $crate::CacheOf<$kind>;
            #[doc = "A member of the handler chain of [`" $kind "`]."]
            #[allow(dead_code)]
            pub type [<$kind Handler>] = $crate::Handler<$kind>;
            #[doc = "An index function for [`" $kind "`]."]
            #[allow(dead_code)]
            pub type [<$kind Indexer>] = $crate::Indexer<$kind>;

            #[doc = "The controller of [`" $kind "`] in `factory`."]
            #[doc(alias = "" "New" $kind "Controller")]
            #[allow(dead_code)]
            #[inline]
            pub fn [<new_ $name _controller>](factory: &$crate::SharedControllerFactory) -> [<$kind Controller>] {
                factory.controller::<$kind>()
            }

            #[doc = "Turns a handler of [`" $kind "`] into an untyped one."]
            #[doc(alias = "" "From" $kind "HandlerToHandler")]
            #[allow(dead_code)]
            pub fn [<from_ $name _handler_to_handler>]<F, Fut>(handler: F) -> $crate::Handler<$crate::kube::api::DynamicObject>
            where
                F: FnOnce($crate::Key, Option<::std::sync::Arc<$kind>>) -> Fut + Clone + Send + Sync + 'static,
                Fut: ::core::future::Future<Output = $crate::HandlerResult<$kind>> + Send + 'static,
            {
                $crate::from_object_handler_to_handler(handler)
            }

            #[doc = "Lets `change` edit a copy of a [`" $kind "`], and saves the copy if it differs."]
            #[doc(alias = "" "Update" $kind "DeepCopyOnChange")]
            #[allow(dead_code)]
            pub async fn [<update_ $name _deep_copy_on_change>]<Fut>(
                client: &::std::sync::Arc<impl $crate::UpdateClient<$kind> + ?Sized>,
                object: Option<::std::sync::Arc<$kind>>,
                change: impl FnOnce($kind) -> Fut,
            ) -> $crate::HandlerResult<$kind>
            where
                Fut: ::core::future::Future<Output = ::core::result::Result<$kind, $crate::HandlerError>>,
            {
                $crate::update_deep_copy_on_change(&**client, object, change).await
            }
        }
    };

    ($name:ident, $kind:ident, $status:ty) => {
        $crate::__private::paste! {
            #[doc = "A status handler of [`" $kind "`] as a plain function."]
            #[allow(dead_code)]
            pub type [<$kind StatusHandler>] = $crate::StatusHandler<$kind, $status>;
            #[doc = "A generating handler of [`" $kind "`] as a plain function."]
            #[allow(dead_code)]
            pub type [<$kind GeneratingHandler>] = $crate::GeneratingHandler<$kind, $status>;

            #[allow(dead_code)]
            fn [<status_of_ $name>](object: &mut $kind) -> &mut Option<$status> {
                &mut object.status
            }

            #[doc = "Calls `handler` for each [`" $kind "`], and writes the status that it returns if that differs."]
            ///
            /// `condition` reports how it went. The rules are those of `register_status_handler`.
            #[doc(alias = "" "Register" $kind "StatusHandler")]
            #[allow(dead_code)]
            pub fn [<register_ $name _status_handler>]<F, Fut>(
                controller: &[<$kind Controller>],
                condition: impl $crate::condition::Reporter<$status>,
                name: impl ::core::convert::Into<$crate::StatusHandlerOptions>,
                handler: F,
            ) -> $crate::Registration
            where
                F: FnOnce(::std::sync::Arc<$kind>, $status) -> Fut + Clone + Send + Sync + 'static,
                Fut: ::core::future::Future<Output = ::core::result::Result<$status, $crate::StatusError<$status>>> + Send + 'static,
            {
                $crate::register_status_handler(controller, [<status_of_ $name>], condition, name, handler)
            }

            #[doc = "Calls `handler` for each [`" $kind "`], applies the children that it returns, and writes the status."]
            ///
            /// `name` is the id of the children's set. The rules are those of `register_generating_handler`.
            #[doc(alias = "" "Register" $kind "GeneratingHandler")]
            #[allow(dead_code)]
            pub fn [<register_ $name _generating_handler>]<F, Fut, Wanted>(
                controller: &[<$kind Controller>],
                apply: $crate::Apply,
                condition: impl $crate::condition::Reporter<$status>,
                name: impl ::core::convert::Into<$crate::HandlerName>,
                handler: F,
                options: $crate::GeneratingHandlerOptions,
            ) -> $crate::Registration
            where
                F: FnOnce(::std::sync::Arc<$kind>, $status) -> Fut + Clone + Send + Sync + 'static,
                Fut: ::core::future::Future<Output = ::core::result::Result<(Wanted, $status), $crate::StatusError<$status>>>
                    + Send
                    + 'static,
                Wanted: Into<$crate::Generated<$status>> + Send + 'static,
            {
                $crate::register_generating_handler(controller, [<status_of_ $name>], apply, condition, name, handler, options)
            }
        }
    };
}

// The feature is tested here, because a `cfg` inside a macro would read the features of the macro's caller.
#[cfg(not(feature = "mock"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __api_mocks {
    ($($ignored:tt)*) => {};
}

#[cfg(feature = "mock")]
#[doc(hidden)]
#[macro_export]
macro_rules! __api_mocks {
    (@group $handle:ident; $($name:ident: $kind:ident),+) => {
        // mockall's macros need their caller to depend on mockall, so this is put together from mocks made here.
        /// A mock of the group's [`Interface`].
        #[derive(Default)]
        #[allow(dead_code)]
        pub struct MockInterface {
            $($name: $crate::mock::MockAccessor<$crate::$handle<$kind>>,)+
        }

        impl Interface for MockInterface {
            $(fn $name(&self) -> $crate::$handle<$kind> {
                self.$name.controller()
            })+
        }

        $crate::__private::paste! {
            #[allow(dead_code)]
            impl MockInterface {
                /// A mock that expects no call.
                pub fn new() -> Self {
                    Self::default()
                }

                $(
                    #[doc = "Expects a call of [`Interface::" $name "`]."]
                    pub fn [<expect_ $name>](&mut self) -> &mut $crate::mock::AccessorExpectation<$crate::$handle<$kind>> {
                        self.$name.expect_controller()
                    }
                )+
            }
        }
    };

    (@client $kind:ident) => {
        $crate::__private::paste! {
            #[doc = "A mock of [`" $kind "Client`]."]
            #[allow(dead_code)]
            pub type [<Mock $kind Client>] = $crate::mock::MockControllerOf<$kind>;
        }
    };

    ($kind:ident) => {
        $crate::__api_mocks!(@client $kind);
        $crate::__private::paste! {
            #[doc = "A mock of [`" $kind "Controller`]."]
            #[allow(dead_code)]
            pub type [<Mock $kind Controller>] = $crate::mock::MockControllerOf<$kind>;
            #[doc = "A mock of [`" $kind "Cache`]."]
            #[allow(dead_code)]
            pub type [<Mock $kind Cache>] = $crate::mock::MockCacheOf<$kind>;
        }
    };
}
