import java.nio.file.Files;
import java.nio.file.Path;

/**
 * Links, and so verifies, the classes that a file lists. Prints how many it could, after any that were
 * rejected.
 */
public final class Linker {
    private Linker() {}

    public static void main(String[] arguments) throws java.io.IOException, ClassNotFoundException {
        int linked = 0;
        for (String name : Files.readAllLines(Path.of(arguments[0]))) {
            try {
                Class.forName(name, false, Linker.class.getClassLoader()).getDeclaredConstructors();
                linked++;
            } catch (VerifyError | ClassFormatError rejected) {
                System.out.println(rejected);
            } catch (LinkageError needsAnotherLibrary) {
                continue;
            }
        }
        System.out.println(linked);
    }
}
